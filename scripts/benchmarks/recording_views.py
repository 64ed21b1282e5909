"""Whether contrastive pretraining on shifted, stretched and amplified views helps in recordings.

One dictionary of 256 atoms codes mean-free windows of one period at sparsity 3; the score is the
residual. Only the way in which the atoms are learned differs.
"""

from __future__ import annotations

import math
from functools import partial

import harness

import numpy as np
import recordings
import torch
from numpy.lib.stride_tricks import sliding_window_view
from scipy.ndimage import uniform_filter1d

import cdl_lightning as cdl

N_ATOMS = 256
SPARSITY = 3
# Longer windows are smoothed and thinned to at most this many values.
MAX_WINDOW_VALUES = 48
MAX_TRAINING_WINDOWS = 4000
# A view differs from its window by up to these shares of the window's length or amplitude.
MAX_SHIFT = 0.03
MAX_STRETCH = 0.05
MAX_GAIN = 0.2

# The settings of the Recipe for each way of learning the atoms.
VARIANTS: dict[str, dict[str, float]] = {
    "K-SVD": {"steps": 0, "refine_iter": 3},
    "NT-Xent": {"steps": 100, "refine_iter": 0, "reconstruction": 0.0},
    "NT-Xent with reconstruction": {"steps": 100, "refine_iter": 0},
    "NT-Xent, then K-SVD": {"steps": 100, "refine_iter": 3},
}


def random_views(windows: torch.Tensor) -> torch.Tensor:
    """Shift, stretch and amplify each of (windows, values) at random. The views are mean-free."""
    shift, stretch, gain = 2 * torch.rand(3, len(windows), 1) - 1

    # ``grid_sample`` reads a window as an image of one row, with positions from -1 to 1.
    positions = torch.linspace(-1, 1, windows.shape[1])
    positions = positions * (1 + MAX_STRETCH * stretch) + 2 * MAX_SHIFT * shift
    grid = torch.stack([positions, torch.zeros_like(positions)], dim=-1)
    images = torch.nn.functional.grid_sample(
        windows[:, None, None], grid[:, None], padding_mode="border", align_corners=True
    )
    views = images[:, 0, 0]
    return (views - views.mean(dim=1, keepdim=True)) * (1 + MAX_GAIN * gain)


def mean_free_windows(signal: np.ndarray, length: int) -> np.ndarray:
    """The window of ``length`` steps that starts at each step, thinned and less its mean."""
    stride = math.ceil(length / MAX_WINDOW_VALUES)
    windows = sliding_window_view(uniform_filter1d(signal, stride), length)[:, ::stride]
    return windows - windows.mean(axis=1, keepdims=True)


def residual_scores(train: np.ndarray, test: np.ndarray, recipe: cdl.Recipe) -> np.ndarray:
    """For each test step, the mean norm of the residuals of the windows that cover it."""
    length = recordings.window_length(train[:, 0])
    train_windows = mean_free_windows(train[:, 0], length)
    stride = math.ceil(len(train_windows) / MAX_TRAINING_WINDOWS)
    model = harness.fit_recipe(
        recipe, train_windows[::stride], augment=random_views, val_fraction=0
    )

    test_windows = mean_free_windows(test[:, 0], length)
    residuals = test_windows - model.decode(model.encode(test_windows))
    window_scores = np.linalg.norm(residuals, axis=1)
    return uniform_filter1d(recordings.at_window_centres(window_scores, length), length)


def main() -> None:
    options = harness.options(__doc__)
    ucr = recordings.load_recordings(options.data, "ucr")
    table = harness.Table("atoms from", "UCR, share found")
    for name, settings in VARIANTS.items():
        recipe = cdl.Recipe("reconstruct", N_ATOMS, SPARSITY, **settings)
        table.add(name, recordings.share_found(partial(residual_scores, recipe=recipe), ucr))


if __name__ == "__main__":
    main()
