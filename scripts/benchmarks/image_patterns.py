"""Convolutional atoms in images, beside SPORCO's ``ConvBPDNDictLearn``.

Planted atoms show how well and how fast they come back. With --data, photographs show the error at
equally many non-zeros.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib.util import find_spec
from statistics import fmean
from typing import TYPE_CHECKING

import harness

import numpy as np
import torch
from patterns import Problem, match_score
from scipy.ndimage import gaussian_filter

import cdl_lightning as cdl

if TYPE_CHECKING:
    from sporco.dictlrn.cbpdndl import ConvBPDNDictLearn

SIDE = 8
N_ATOMS = 6
N_IMAGES = 8
IMAGE_SIDE = 128
N_EVENTS = 1500
MIN_AMPLITUDE = 1
MAX_AMPLITUDE = 3
NOISE_SIGMA = 0.05
PLANTED_L1_WEIGHT = 0.2

PHOTO_ATOMS = 16
PHOTO_SIDE = 128
PHOTO_L1_WEIGHT = 0.1
# Both methods get the photographs less a Gaussian blur of this many pixels.
LOW_PASS_SIGMA = 3
THRESHOLD_BISECTIONS = 12

Method = Callable[[np.ndarray, int], np.ndarray]
"""From (images, height, width) and a seed to atoms of shape (atoms, height, width, 1)."""


def planted_problem(seed: int) -> Problem:
    """Gaussian unit atoms, and grey images that hold them at random places, in white noise."""
    rng = np.random.default_rng(seed)
    atoms = rng.standard_normal((N_ATOMS, SIDE, SIDE))
    atoms /= np.linalg.norm(atoms, axis=(1, 2), keepdims=True)
    x = NOISE_SIGMA * rng.standard_normal((N_IMAGES, IMAGE_SIDE, IMAGE_SIDE))
    for image in rng.integers(N_IMAGES, size=N_EVENTS):
        row, column = rng.integers(IMAGE_SIDE - SIDE + 1, size=2)
        amplitude = rng.uniform(MIN_AMPLITUDE, MAX_AMPLITUDE)
        x[image, row : row + SIDE, column : column + SIDE] += amplitude * rng.choice(atoms)
    return Problem(x, atoms[..., None])


def learn_with_ours(x: np.ndarray, seed: int, n_atoms: int = N_ATOMS) -> np.ndarray:
    return cdl.ConvDictionaryLearner(n_atoms, (SIDE, SIDE), random_state=seed).fit(x).components_


def solved_by_sporco(
    x: np.ndarray, seed: int, n_atoms: int, l1_weight: float, iterations: int
) -> ConvBPDNDictLearn:
    """SPORCO takes (height, width, images), here in float32, for which it is faster."""
    from sporco.dictlrn.cbpdndl import ConvBPDNDictLearn

    start = np.random.default_rng(seed).standard_normal((SIDE, SIDE, n_atoms), np.float32)
    # These are the settings of SPORCO's example for grey images, but for the atoms' zero mean.
    settings = {
        "MaxMainIter": iterations,
        "CBPDN": {"rho": 50 * l1_weight + 0.5},
        "CCMOD": {"rho": 10.0},
    }
    options = ConvBPDNDictLearn.Options(settings, dmethod="cns")
    images = np.ascontiguousarray(x.transpose(1, 2, 0), np.float32)
    learner = ConvBPDNDictLearn(start, images, l1_weight, options, dmethod="cns")
    learner.solve()
    return learner


def atoms_of(learner: ConvBPDNDictLearn) -> np.ndarray:
    return learner.getdict().reshape(SIDE, SIDE, 1, -1).transpose(3, 0, 1, 2)


def compare_on_planted(methods: dict[str, Method], seeds: range) -> None:
    table = harness.Table("planted", "match", "worst seed", "seconds", "over ours", digits=3)
    mean_seconds = {}
    for name, method in methods.items():
        # A small problem comes first, so that imports and compilation are not timed.
        method(planted_problem(0).x[:2, :32, :32], 0)
        matches = []
        times = []
        for seed in seeds:
            problem = planted_problem(seed)
            atoms, seconds = harness.timed(method, problem.x, seed)
            matches.append(match_score(atoms, problem.atoms))
            times.append(seconds)
        mean_seconds[name] = fmean(times)
        ratio = mean_seconds[name] / mean_seconds["ours"]
        table.add(name, fmean(matches), min(matches), mean_seconds[name], f"{ratio:.0f}")


def photo_details(images: list[np.ndarray]) -> np.ndarray:
    """The middle of each image, scaled to [0, 1] and without its low frequencies."""
    crops = []
    for image in images:
        details = (image - gaussian_filter(image, LOW_PASS_SIGMA)) / 255
        top, left = (np.array(image.shape) - PHOTO_SIDE) // 2
        crops.append(details[top : top + PHOTO_SIDE, left : left + PHOTO_SIDE])
    return np.stack(crops)


def coded_by_layer(x: np.ndarray, atoms: np.ndarray, most: int) -> tuple[int, np.ndarray]:
    """The non-zeros and the fit at the lowest threshold that gives no more than ``most``."""
    layer = cdl.ConvDictionaryLayer(1, len(atoms), (SIDE, SIDE)).requires_grad_(False)
    layer.weight.copy_(torch.from_numpy(atoms).movedim(3, 1))
    images = torch.from_numpy(x).float()[:, None]
    too_low = 0.0
    high_enough = SIDE * float(abs(x).max())
    for _ in range(THRESHOLD_BISECTIONS):
        layer.threshold = (too_low + high_enough) / 2
        if layer(images).count_nonzero() > most:
            too_low = layer.threshold
        else:
            high_enough = layer.threshold
    layer.threshold = high_enough
    activations = layer(images)
    return int(activations.count_nonzero()), layer.decode(activations)[:, 0].numpy()


def compare_on_photos(x: np.ndarray, iterations: int) -> None:
    """Both learn on ``x`` and code it. SPORCO's number of non-zeros limits our pursuit."""
    table = harness.Table("photographs", "non-zeros", "relative error", "seconds", digits=3)

    def add_row(name: str, n_non_zeros: int, fitted: np.ndarray, seconds: float | str) -> None:
        table.add(name, n_non_zeros, float(np.linalg.norm(x - fitted) / np.linalg.norm(x)), seconds)

    peer, seconds = harness.timed(solved_by_sporco, x, 0, PHOTO_ATOMS, PHOTO_L1_WEIGHT, iterations)
    most = np.count_nonzero(peer.getcoef())
    add_row("sporco", most, peer.reconstruct().squeeze().transpose(2, 0, 1), seconds)
    add_row("sporco's atoms, our pursuit", *coded_by_layer(x, atoms_of(peer), most), "")
    atoms, seconds = harness.timed(learn_with_ours, x, 0, PHOTO_ATOMS)
    add_row("ours", *coded_by_layer(x, atoms, most), seconds)


def main() -> None:
    needs_data = any(word.startswith("--data") for word in sys.argv)
    options = harness.options(__doc__, data=needs_data, seeds=3, iterations=200)

    def learn_with_sporco(x: np.ndarray, seed: int) -> np.ndarray:
        return atoms_of(solved_by_sporco(x, seed, N_ATOMS, PLANTED_L1_WEIGHT, options.iterations))

    if not find_spec("sporco"):
        print("sporco is not installed, and is skipped.")
        compare_on_planted({"ours": learn_with_ours}, range(options.seeds))
        return
    compare_on_planted({"ours": learn_with_ours, "sporco": learn_with_sporco}, range(options.seeds))
    if needs_data:
        photos = list(harness.grey_images(options.data).values())
        compare_on_photos(photo_details(photos), options.iterations)


if __name__ == "__main__":
    main()
