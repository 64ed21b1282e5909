"""The atoms of windows: how they start, and the codes and views with which they are pretrained.

Each scale's atoms form several small dictionaries, each coded at sparsity 1. So at every position,
the atom with the largest absolute response in its dictionary *wins*.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Generator, Tensor

from cdl_lightning.base.tensors import unit_rows
from cdl_lightning.coders import OMP
from cdl_lightning.dictionary.ksvd import ksvd_by_group
from cdl_lightning.dictionary.residuals import GroupedAtoms
from cdl_lightning.jobs.sequences.windows import MaskedSequences, Scales
from cdl_lightning.training.augmentations import Augmentation, Mask, View

_USUAL_DICTIONARY_SIZE = 8
# An atom starts as a window plus this much of a random unit vector, as windows may be equal or 0.
_START_NOISE = 1e-3

# Pretraining pools a sequence's codes over this many evenly spaced positions.
_POOLED_POSITIONS = 32
# The temperature of the softmax that stands in for the choice of the winner.
_WIN_TEMPERATURE = 0.5
# This is added under the square root of a pooled code, whose slope would be infinite at 0.
_ROOT_OFFSET = 0.01


def dictionary_size(atoms_per_scale: int) -> int:
    """The divisor of ``atoms_per_scale`` whose ratio to the usual size is nearest to 1."""
    divisors = [size for size in range(1, atoms_per_scale + 1) if atoms_per_scale % size == 0]
    usual = _USUAL_DICTIONARY_SIZE
    return min(divisors, key=lambda size: max(size / usual, usual / size))


def learned_atoms(
    windows: Tensor, atoms_per_scale: int, n_passes: int, rng: np.random.Generator
) -> Tensor:
    """Start each dictionary from random windows, and refine it by K-SVD at sparsity 1.

    Args:
        windows: Whitened windows, (scales, windows, channels * taps).
        atoms_per_scale: The total over a scale's dictionaries.
        n_passes: The passes of K-SVD. With 0, the atoms stay as they start.
        rng: Draws the starts.

    Returns:
        Unit atoms, (scales * atoms_per_scale, channels * taps), one scale after another.
    """
    _, n_windows, width = windows.shape
    size = dictionary_size(atoms_per_scale)
    n_dictionaries = atoms_per_scale // size
    dictionary_of_atom = torch.arange(n_dictionaries).repeat_interleave(size)
    atoms_by_scale = []
    for scale_windows in windows:
        starts = []
        for _ in range(n_dictionaries):
            noise = _START_NOISE * _random_directions(size, width, rng)
            starts.append(unit_rows(scale_windows[rng.integers(n_windows, size=size)] + noise))
        dictionaries = GroupedAtoms(torch.cat(starts), dictionary_of_atom)
        copies = scale_windows.repeat(n_dictionaries, 1)  # Each dictionary learns from all windows.
        row_counts = [n_windows] * n_dictionaries
        learned = ksvd_by_group(copies, row_counts, dictionaries, OMP(1), n_passes)
        atoms_by_scale.append(learned.atoms)
    return torch.cat(atoms_by_scale)


def random_atoms(scales: Scales, atoms_per_scale: int, rng: np.random.Generator) -> Tensor:
    """Random unit atoms, (scales * atoms_per_scale, channels * taps)."""
    n_atoms = scales.n_scales * atoms_per_scale
    return _random_directions(n_atoms, scales.n_channels * scales.n_taps, rng)


def _random_directions(count: int, width: int, rng: np.random.Generator) -> Tensor:
    return unit_rows(torch.from_numpy(rng.standard_normal((count, width))).float())


def soft_pooled_codes(scales: Scales, atoms: Tensor, x: Tensor, mask: Tensor | None) -> Tensor:
    """Differentiable codes of whole sequences, for pretraining. They are centred over the batch.

    For each atom and each half of a sequence, they say how often the atom wins with a positive
    response, how often with a negative one, and how strongly. A softmax stands in for the choice
    of the winner.

    Args:
        scales: How the sequences become windows.
        atoms: The atoms of one scale after another.
        x: The sequences, as flat rows.
        mask: True where ``x`` is observed, or None.
    """
    n_samples = len(x)
    positions = (torch.arange(_POOLED_POSITIONS) + 0.5).expand(n_samples, -1) / _POOLED_POSITIONS
    windows = scales.windows(scales.standardised(x, mask), positions)
    filters = scales.filters(atoms)
    size = dictionary_size(filters.shape[1])
    # (scales, dictionaries, atoms, samples * positions)
    responses = (filters @ windows.mT).unflatten(1, (-1, size))

    magnitudes = responses.abs()
    wins = (magnitudes / _WIN_TEMPERATURE).softmax(2)
    positive_wins = wins * (responses > 0)
    negative_wins = wins - positive_wins
    statistics = torch.stack([positive_wins, negative_wins, wins * magnitudes])

    by_half = statistics.unflatten(-1, (n_samples, 2, _POOLED_POSITIONS // 2)).mean(-1)
    by_sample = by_half.movedim(-2, 0).flatten(1)
    codes = (by_sample + _ROOT_OFFSET).sqrt()
    return codes - codes.mean(0)


@dataclass
class Crop(Augmentation):
    """Hides a random stretch at each end of a sequence, and adds Gaussian noise.

    Args:
        n_channels: The number of channels in the flat rows.
        share: The most that is hidden at each end, as a share of the sequence's length.
        noise: The noise's standard deviation, over that of the same channel of the sequence.
    """

    n_channels: int
    share: float = 0.03
    noise: float = 0.02

    def __call__(self, x: Tensor, mask: Mask = None, generator: Generator | None = None) -> View:
        sequences = MaskedSequences.of_rows(x, mask, self.n_channels)
        cropped_mask = self._cropped_mask(sequences, generator)
        noisy_values = self._noisy_values(sequences, generator)
        return noisy_values.flatten(1), cropped_mask.flatten(1)

    def _cropped_mask(self, sequences: MaskedSequences, generator: Generator | None) -> Tensor:
        n_samples, n_steps, _ = sequences.mask.shape
        device = sequences.mask.device
        first, last = sequences.spans()
        cuts = torch.rand(2, n_samples, generator=generator, device=device)
        cuts *= self.share * (last - first)
        new_first = (first + cuts[0]).floor()
        new_last = (last - cuts[1]).ceil()

        times = torch.arange(n_steps, device=device)
        is_inside = (times >= new_first[:, None]) & (times <= new_last[:, None])
        return sequences.mask & is_inside[..., None]

    def _noisy_values(self, sequences: MaskedSequences, generator: Generator | None) -> Tensor:
        x = sequences.values
        observed = x.where(sequences.mask, torch.nan)
        centred = observed - observed.nanmean(1, keepdim=True)
        deviations = centred.square().nanmean(1, keepdim=True).sqrt().nan_to_num()
        noise = torch.randn(x.shape, generator=generator, device=x.device) * deviations
        return x + self.noise * noise
