"""Turning a unit row into a code of a few bytes, and back.

A code's first byte is the index of the row's weight in ``WEIGHTS``. Its slots follow, packed
without gaps from the lowest bit up. Each is a field of bits: the index of an atom in the high
ones, and the index of a level, which is that atom's quantised coefficient, in the low ones.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.base.codes import Codes
from cdl_lightning.coders import OMP
from cdl_lightning.data.caches import PicklesWithoutCaches
from cdl_lightning.kernels import correlators, packed, products, threads
from cdl_lightning.kernels.panels import ROUNDED_LENGTH

WEIGHT_BITS = 8
MOST_LEVEL_BITS = 8
# The weights run from 0.26 to 3.8, and are finest near 1, where those of exact codes are.
WEIGHTS = np.exp(0.02 * np.sinh(np.linspace(-4.9, 4.9, 2**WEIGHT_BITS))).astype(np.float32)

USUAL_COSINE_EXPONENT = 0.7
"""It finds the most true neighbours among rows like those that the atoms were learned from."""
# A field is read as part of a little-endian word of four bytes, in which it starts at most 7 bits
# from the bottom.
_WORD_BYTES = 4
_WORD_DTYPE = "<u4"
_MOST_FIELD_BITS = 8 * _WORD_BYTES - 7


class Slots(NamedTuple):
    """The content of some rows' slots. Both arrays are (rows, slots)."""

    atom_indices: ndarray
    level_indices: ndarray


class Encoded(NamedTuple):
    codes: ndarray
    """(rows, n_bytes) bytes."""
    errors: ndarray
    """Each row's coding error, ``1 - cosine(decoded, row)²``."""


@dataclass(frozen=True, eq=False)
class Codec(PicklesWithoutCaches):
    """A row is about ``mean + Σ levels[k, level_indices[k]] * atoms[atom_indices[k]]``.

    Attributes:
        n_bytes: The size of a code.
        mean: (features,).
        atoms: (atoms, features), of unit length. Their number is a power of two.
        level_bits: (slots,), the number of bits in each slot's level.
        levels: (slots, most levels), signed. A slot with fewer levels repeats its first.
        cosine_exponent: The p in a row's weight, ``cosine(decoded, row) ** p / |decoded|``. Above
            0, badly coded rows score lower; so rows of a kind that the atoms have not seen are
            seldom found. A file calls it "doubt".
    """

    n_bytes: int
    mean: Tensor
    atoms: Tensor
    level_bits: Tensor
    levels: Tensor
    cosine_exponent: float = USUAL_COSINE_EXPONENT

    def __post_init__(self) -> None:
        """Check every size here, because the kernels check no bounds."""
        if not (self._has_valid_dictionary() and self._has_valid_fields()):
            raise ValueError("its parts do not fit each other")

    def _has_valid_dictionary(self) -> bool:
        """Whether all numbers are finite float32, and every possible atom index has an atom."""
        for tensor in (self.mean, self.atoms, self.levels):
            if tensor.dtype != torch.float32 or not tensor.isfinite().all():
                return False
        return self.atoms.shape == (2**self.atom_bits, self.n_features)

    def _has_valid_fields(self) -> bool:
        """Whether each field fits in a word, all fit in a code, and each index has a level."""
        fewest_level_bits = int(self.level_bits.min())
        most_level_bits = int(self.level_bits.max())
        code_bits = WEIGHT_BITS + int((self.level_bits + self.atom_bits).sum())
        return (
            fewest_level_bits >= 1
            and most_level_bits <= MOST_LEVEL_BITS
            and most_level_bits + self.atom_bits <= _MOST_FIELD_BITS
            and self.levels.shape == (len(self.level_bits), 2**most_level_bits)
            and self.n_bytes >= _WORD_BYTES
            and code_bits <= 8 * self.n_bytes
        )

    @property
    def n_features(self) -> int:
        return len(self.mean)

    @property
    def atom_bits(self) -> int:
        """The number of bits in an atom's index."""
        return len(self.atoms).bit_length() - 1

    @cached_property
    def fields(self) -> ndarray:
        """Where each slot lies in a code, as (slots, 4) for ``kernels.packed``.

        The columns are the first byte of the word that holds the field, the field's shift in that
        word, its bit mask, and its number of level bits. No word reaches past the code's end.
        """
        level_bits = self.level_bits.numpy()
        field_bits = level_bits + self.atom_bits
        first_bits = WEIGHT_BITS + field_bits.cumsum() - field_bits
        first_bytes = np.minimum(first_bits // 8, self.n_bytes - _WORD_BYTES)
        shifts = first_bits - 8 * first_bytes
        bit_masks = 2**field_bits - 1
        return np.stack([first_bytes, shifts, bit_masks, level_bits], axis=1).astype(np.uint32)

    @cached_property
    def atoms_and_mean(self) -> Tensor:
        """The atoms and then the mean, as the rows with which a query is multiplied."""
        return torch.cat([self.atoms, self.mean[None]])

    def encode(self, x: Tensor) -> Encoded:
        """The codes of these unit rows, and what each loses."""
        slots = self.choose_slots(x)
        decoded = self.decode(slots)
        lengths = decoded.norm(dim=1).clamp_min(1e-9)
        cosines = (decoded.mul_(x).sum(1) / lengths).clamp_(0, 1)

        codes = np.zeros((len(x), self.n_bytes), np.uint8)
        codes[:, 0] = _nearest_weight_indices(cosines**self.cosine_exponent / lengths)
        for k, (first_byte, shift, _, level_bits) in enumerate(self.fields.tolist()):
            field = (slots.atom_indices[:, k] << level_bits) | slots.level_indices[:, k]
            words = (field << shift).astype(_WORD_DTYPE)
            word_bytes = words.view(np.uint8).reshape(-1, _WORD_BYTES)
            codes[:, first_byte : first_byte + _WORD_BYTES] |= word_bytes
        return Encoded(codes, errors=(1 - cosines.square()).numpy())

    def unpack(self, codes: ndarray) -> ndarray:
        """The decoded rows times their weights. Their products with a query are the scores."""
        first_bytes, shifts, bit_masks, level_bits = self.fields.T.astype(np.int64)
        word_bytes = codes[:, first_bytes[:, None] + np.arange(_WORD_BYTES)]
        words = np.ascontiguousarray(word_bytes).view(_WORD_DTYPE)[..., 0]
        fields = (words >> shifts) & bit_masks
        slots = Slots(atom_indices=fields >> level_bits, level_indices=fields % 2**level_bits)
        return self.decode(slots).numpy() * WEIGHTS[codes[:, :1]]

    def decode(self, slots: Slots) -> Tensor:
        """The rows that these slots stand for, without their weights."""
        slot_numbers = torch.arange(len(self.levels))
        coefficients = self.levels[slot_numbers, torch.from_numpy(slots.level_indices)]
        codes = Codes(torch.from_numpy(slots.atom_indices), coefficients, len(self.atoms))
        return codes.decode(self.atoms).add_(self.mean)

    def choose_slots(self, x: Tensor) -> Slots:
        """Fill the slots with OMP's atoms and the nearest levels, and then improve each in turn."""
        codes = ordered_omp(x - self.mean, self.atoms, n_slots=len(self.levels))
        nearest_levels = (codes.values[:, :, None] - self.levels).abs_().argmin(2)
        slots = Slots(codes.indices.numpy(), nearest_levels.numpy())
        self._improve_in_place(slots, residual=self.decode(slots).neg_().add_(x).numpy())
        return slots

    def _improve_in_place(self, slots: Slots, residual: ndarray) -> None:
        """Give each slot in turn the atom and level that fit best while the others stay fixed.

        Products in 16 bits are fine enough for that, and a second sweep finds no more neighbours.
        """
        atoms = self.atoms.numpy()
        levels = self.levels.numpy()
        correlator = correlators.Rounded.of(atoms)
        # Both factors of a rounded product were scaled to ROUNDED_LENGTH.
        unscaling = np.float32(ROUNDED_LENGTH**-2)
        gram = correlator.gram()
        gram[: len(atoms)] *= unscaling
        lengths = np.sqrt(np.einsum("ij,ij->i", residual, residual))[:, None]

        def work(spans: threads.Spans) -> None:
            block = correlators.Block.of(correlator, products.BLOCK_ROWS)
            for start, stop in spans:
                span = slice(start, stop)
                correlators.correlate_block(correlator, residual[span], block)
                block.products[: stop - start] *= unscaling * lengths[span]
                packed.improve(
                    block.products,
                    gram,
                    levels,
                    slots.atom_indices[span],
                    slots.level_indices[span],
                )

        n_rows = len(residual)
        threads.share(work, n_rows, grain=products.BLOCK_ROWS, cost=n_rows * atoms.size)


def ordered_omp(x: Tensor, atoms: Tensor, n_slots: int) -> Codes:
    """OMP's codes with the largest coefficient first, so that each slot has its own usual size."""
    codes = OMP(n_slots)(x, atoms)
    order = codes.values.abs().argsort(dim=1, descending=True, stable=True)
    return Codes(codes.indices.gather(1, order), codes.values.gather(1, order), codes.n_atoms)


def _nearest_weight_indices(weights: Tensor) -> ndarray:
    """For each weight, the index of the entry of ``WEIGHTS`` that is nearest in ratio.

    No entry is exactly 1, so all weights are first scaled by the least entry above it. Nearly exact
    codes would otherwise fall on either side by chance, and that step would decide the order of
    rows that are nearly parallel.
    """
    geometric_midpoints = np.sqrt(WEIGHTS[1:] * WEIGHTS[:-1])
    return np.searchsorted(geometric_midpoints, weights.numpy() * WEIGHTS[len(WEIGHTS) // 2])
