"""Whether contrastive pretraining on shifted, stretched and amplified views helps in recordings.

One dictionary of 256 atoms codes mean-free windows of one period at sparsity 3; the score is the
residual. Only the way in which the atoms are learned differs.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import harness

import numpy as np
import torch
import torch.nn.functional as F
from numpy.lib.stride_tricks import sliding_window_view
from recordings import share_found
from scipy.ndimage import uniform_filter1d

import cdl_lightning as cdl
from cdl_lightning.jobs.recordings.windows import find_period

WAYS = {
    "K-SVD": {"refine_iter": 3},
    "NT-Xent": {"steps": 100, "refine_iter": 0, "reconstruction": 0.0},
    "NT-Xent with reconstruction": {"steps": 100, "refine_iter": 0},
    "NT-Xent, then K-SVD": {"steps": 100, "refine_iter": 3},
}


def signal_view(x: torch.Tensor) -> torch.Tensor:
    """Shifted by up to 3% of the window, stretched by up to 5% and amplified by up to 20%."""
    shift, stretch, gain = 2 * torch.rand(3, len(x), 1) - 1
    along = torch.linspace(-1, 1, x.shape[1]) * (1 + 0.05 * stretch) + 0.06 * shift
    grid = torch.stack([along, torch.zeros_like(along)], -1)[:, None]
    view = F.grid_sample(x[:, None, None], grid, padding_mode="border", align_corners=True)[:, 0, 0]
    return (view - view.mean(1, keepdim=True)) * (1 + 0.2 * gain)


def scores(train: Any, test: Any, settings: dict[str, Any]) -> Any:
    span = find_period(train[:, 0]) or 100
    thin = -(-span // 48)

    def windows(x: Any) -> Any:
        cut = sliding_window_view(uniform_filter1d(x[:, 0], thin), span)[:, ::thin]
        return cut - cut.mean(1, keepdims=True)

    rows, new = windows(train), windows(test)
    data = cdl.VectorDataModule(rows[:: -(-len(rows) // 4000)], augment=signal_view, val_fraction=0)
    model = cdl.Recipe("reconstruct", 256, 3, **settings).fit_quietly(data.dataset, data.options)
    left = np.linalg.norm(new - model.decode(model.encode(new)), axis=1)
    return uniform_filter1d(np.pad(left, (span // 2, (span - 1) // 2)), span)


def main() -> None:
    options = harness.options(__doc__)
    table = harness.Table("atoms from", "UCR, share found")
    for name, settings in WAYS.items():
        table.add(name, share_found(partial(scores, settings=settings), options.data))


if __name__ == "__main__":
    main()
