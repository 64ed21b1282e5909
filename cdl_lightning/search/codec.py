"""Unit rows as a few bytes each: a weight, and slots that each hold an atom and a rounded value."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.base.codes import Codes
from cdl_lightning.coders import OMP
from cdl_lightning.kernels import packed, products, threads

# What a row's first byte stands for: 0.26 to 3.8, and finest near 1, where exact codes are.
WEIGHTS = np.exp(0.02 * np.sinh(np.linspace(-4.9, 4.9, 256))).astype(np.float32)
WEIGHT_BITS, MOST_LEVEL_BITS = 8, 8
# Where a code misses much of its row, what it has counts for less: by its cosine to this power.
_CAUTION = 0.7
_SWEEPS = 2


@dataclass(frozen=True, eq=False)
class Codec:
    """A row is about ``mean + sum(levels[k, pick[k]] * atoms[atom[k]] for k in slots)``."""

    n_bytes: int
    mean: Tensor
    atoms: Tensor
    level_bits: Tensor
    """For each slot."""
    levels: Tensor
    """(slots, most levels), signed. A slot with fewer repeats its first."""

    def __post_init__(self) -> None:
        """The kernels check no bounds."""
        bits, floats = self.level_bits, (self.mean, self.atoms, self.levels)
        if not (
            all(t.dtype == torch.float32 and t.isfinite().all() for t in floats)
            and self.atoms.shape == (2**self.atom_bits, len(self.mean))
            and 1 <= int(bits.min()) <= int(bits.max()) <= min(MOST_LEVEL_BITS, 25 - self.atom_bits)
            and self.levels.shape == (len(bits), 2 ** int(bits.max()))
            and max(32, WEIGHT_BITS + int((bits + self.atom_bits).sum())) <= 8 * self.n_bytes
        ):
            raise ValueError("its parts do not fit each other")

    @property
    def atom_bits(self) -> int:
        return len(self.atoms).bit_length() - 1

    @cached_property
    def fields(self) -> ndarray:
        """As the kernels take them."""
        bits = self.level_bits.numpy()
        widths = bits + self.atom_bits
        offsets = WEIGHT_BITS + widths.cumsum() - widths
        first = np.minimum(offsets // 8, self.n_bytes - 4)
        return np.stack([first, offsets - 8 * first, 2**widths - 1, bits], 1).astype(np.uint32)

    @cached_property
    def table(self) -> Tensor:
        """What a query is multiplied with."""
        return torch.cat([self.atoms, self.mean[None]])

    def encode(self, x: Tensor) -> ndarray:
        atoms, picks = self.choose(x)
        made = self.decode(atoms, picks)
        length = made.norm(dim=1).clamp_min(1e-9)
        weight = ((made * x).sum(1) / length).clamp_min(0) ** _CAUTION / length
        out = np.zeros((len(x), self.n_bytes), np.uint8)
        out[:, 0] = np.searchsorted(np.sqrt(WEIGHTS[1:] * WEIGHTS[:-1]), weight.numpy())
        for k, (byte, shift, _, bits) in enumerate(self.fields.tolist()):
            word = ((atoms[:, k] << bits | picks[:, k]) << shift).astype("<u4")
            out[:, byte : byte + 4] |= word.view(np.uint8).reshape(-1, 4)
        return out

    def choose(self, x: Tensor) -> tuple[ndarray, ndarray]:
        """Each slot's atom and level: OMP's, the largest first, and then improved one by one."""
        centred = x - self.mean
        codes = by_size(OMP(len(self.levels))(centred, self.atoms))
        atoms = codes.indices.numpy()
        picks = (codes.values[:, :, None] - self.levels).abs_().argmin(2).numpy()
        residual, dictionary = (x - self.decode(atoms, picks)).numpy(), self.atoms.numpy()
        panels = products.pack(dictionary)
        gram = products.gram(dictionary, panels)

        def work(spans: threads.Spans) -> None:
            left = products.scratch(products.BLOCK_ROWS, len(dictionary), residual.dtype)
            for start, stop in spans:
                products.correlate(residual, np.arange(start, stop), panels, 0, left)
                own = atoms[start:stop], picks[start:stop]
                packed.improve(left, gram, self.levels.numpy(), _SWEEPS, *own)

        threads.share(work, len(x), products.BLOCK_ROWS, len(x) * dictionary.size)
        return atoms, picks

    def decode(self, atoms: ndarray, picks: ndarray) -> Tensor:
        values = self.levels[torch.arange(len(self.levels)), torch.from_numpy(picks)]
        return (
            Codes(torch.from_numpy(atoms), values, len(self.atoms)).decode(self.atoms) + self.mean
        )


def by_size(codes: Codes) -> Codes:
    order = codes.values.abs().argsort(dim=1, descending=True, stable=True)
    return Codes(codes.indices.gather(1, order), codes.values.gather(1, order), codes.n_atoms)
