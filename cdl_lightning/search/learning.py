"""Learning a codec: its atoms, its number of slots, and each slot's levels."""

from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.base.codes import Codes
from cdl_lightning.base.seeds import numpy_stream, torch_stream
from cdl_lightning.base.tensors import unit_rows
from cdl_lightning.coders import OMP
from cdl_lightning.data.rows import Rows
from cdl_lightning.dictionary.groups import as_one_group, blend_copies
from cdl_lightning.dictionary.minibatch import Refinement, mini_batch_size
from cdl_lightning.dictionary.passes import refine
from cdl_lightning.search.codec import (
    MOST_LEVEL_BITS,
    USUAL_COSINE_EXPONENT,
    WEIGHT_BITS,
    Codec,
    ordered_omp,
)

# A tenth of the rows is held out from learning the atoms, but no more than this.
MOST_HELD_OUT_ROWS = 600
# The levels are fitted on at least this many rows, if there are so many.
FEWEST_TUNING_ROWS = 100
# With no rows at all, they are fitted on so many made-up ones, each a mix of so many atoms.
_MADE_UP_ROWS = 400
_MADE_UP_SPARSITY = 32

# The number of atoms is the largest power of two within these limits, but at least 2**6.
_FEWEST_ATOM_BITS = 6
_MOST_ATOM_BITS = 12
_MOST_ATOMS_PER_ROW = 0.6
_MOST_ATOMS_PER_FEATURE = 64
_MOST_DICTIONARY_VALUES = 2**23

# The atoms are learned only if there are this many training rows for each.
_FEWEST_ROWS_PER_ATOM = 1.5
KSVD_PASSES = 4
_MOST_LEARNING_SPARSITY = 16

# Candidates for the mean number of bits in a slot's level. Wide rows do best with few.
_MEAN_LEVEL_BITS = (2.3, 3.5, 5.5, 8)
_LLOYD_STEPS = 8


class LearnedCodec(NamedTuple):
    codec: Codec
    held_out_errors: ndarray
    """The coding error of each row that was held out from learning the atoms."""


class _Quantiser(NamedTuple):
    levels: ndarray
    mean_squared_error: float


class DictionarySize(NamedTuple):
    n_atoms: int
    sparsity: int
    """While the atoms are learned."""


def dictionary_size(n_rows: int, n_features: int, n_bytes: int) -> DictionarySize:
    atom_bits = _choose_atom_bits(n_rows, n_features)
    most_slots = max(_candidate_slot_counts(n_bytes, atom_bits, n_features))
    return DictionarySize(2**atom_bits, int(np.clip(most_slots // 3, 1, _MOST_LEARNING_SPARSITY)))


def learn_codec(
    x: Tensor, n_bytes: int, seed: int, cosine_exponent: float = USUAL_COSINE_EXPONENT
) -> LearnedCodec:
    """Learn a codec of ``n_bytes`` a row from these unit rows."""
    x = x[numpy_stream(seed, "order").permutation(len(x))]
    n_rows, n_features = x.shape
    n_held_out = min(MOST_HELD_OUT_ROWS, n_rows // 10)
    held_out = x[:n_held_out]
    train = x[n_held_out:]
    mean = x.mean(0)

    atoms = _learn_atoms(train - mean, *dictionary_size(n_rows, n_features, n_bytes), seed)
    train = train[: n_training_rows_to_tune(n_held_out)]
    return tune_codec(n_bytes, mean, atoms, held_out, train, cosine_exponent)


def n_training_rows_to_tune(n_held_out: int) -> int:
    """How many training rows join the held-out ones to fit the levels.

    Training rows get sparser codes than new rows, and both kinds will be stored.
    """
    return max(n_held_out // 3, FEWEST_TUNING_ROWS - n_held_out)


def tune_codec(
    n_bytes: int,
    mean: Tensor,
    atoms: Tensor,
    held_out: Tensor,
    train: Tensor,
    cosine_exponent: float = 0.0,
) -> LearnedCodec:
    """The best codec over a power of two of atoms, for some held-out and some training unit rows.

    Levels are fitted for a few numbers of slots, from many coarse slots to few fine ones, and the
    codec with the lowest error is chosen.
    """
    x = torch.cat([held_out, train])
    atom_bits = len(atoms).bit_length() - 1
    candidates = []
    for n_slots in _candidate_slot_counts(n_bytes, atom_bits, x.shape[1]):
        coefficients = ordered_omp(x - mean, atoms, n_slots).values
        bit_budget = 8 * n_bytes - WEIGHT_BITS - n_slots * atom_bits
        level_bits, levels = _fit_levels(coefficients.abs().numpy(), bit_budget)
        candidates.append(Codec(n_bytes, mean, atoms, level_bits, levels, cosine_exponent))

    codec = min(candidates, key=lambda candidate: _residual_norm(candidate, x))
    return LearnedCodec(codec, codec.encode(held_out).errors)


def codec_without_rows(n_bytes: int, atoms: Tensor) -> Codec:
    """A codec over any number of unit atoms, for made-up rows that each mix a few of them."""
    n_atoms, n_features = atoms.shape
    generator = torch_stream(0, "made-up rows")
    indices = torch.randint(n_atoms, (_MADE_UP_ROWS, _MADE_UP_SPARSITY), generator=generator)
    # A row's coefficients fall off, from the first to the last.
    sizes = 1 / torch.arange(1, _MADE_UP_SPARSITY + 1)
    values = sizes * torch.randn(indices.shape, generator=generator)
    x = unit_rows(Codes(indices, values, n_atoms).decode(atoms))

    n_padded = 2 ** max(1, (n_atoms - 1).bit_length())
    padded = atoms[torch.arange(n_padded) % n_atoms]  # Every index of a code needs an atom.
    return tune_codec(n_bytes, torch.zeros(n_features), padded, held_out=x[:0], train=x).codec


def _choose_atom_bits(n_rows: int, n_features: int) -> int:
    """The base-2 logarithm of the number of atoms."""
    most_atoms = min(
        _MOST_ATOMS_PER_ROW * n_rows,
        _MOST_ATOMS_PER_FEATURE * n_features,
        _MOST_DICTIONARY_VALUES / n_features,
    )
    return int(np.clip(np.log2(most_atoms), _FEWEST_ATOM_BITS, _MOST_ATOM_BITS))


def _candidate_slot_counts(n_bytes: int, atom_bits: int, n_features: int) -> list[int]:
    """How many slots fit in a code at each of ``_MEAN_LEVEL_BITS``, ascending and distinct."""
    bits_for_slots = 8 * n_bytes - WEIGHT_BITS
    most_slots = min(n_features, 2**atom_bits)
    counts = set()
    for level_bits in _MEAN_LEVEL_BITS:
        n_fitting = bits_for_slots / (atom_bits + level_bits)
        counts.add(int(np.clip(n_fitting, 1, most_slots)))
    return sorted(counts)


def _residual_norm(codec: Codec, x: Tensor) -> float:
    return float((codec.decode(codec.choose_slots(x)) - x).norm())


def _learn_atoms(x: Tensor, n_atoms: int, sparsity: int, seed: int) -> Tensor:
    """K-SVD on centred rows, from atoms that each mix two rows and a little noise.

    With too few rows nothing is learned: the atoms are such mixtures, and then random ones.
    """
    atoms = unit_rows(torch.randn(n_atoms, x.shape[1], generator=torch_stream(seed, "atoms")))
    n_mixtures = min(n_atoms, int(len(x) / _FEWEST_ROWS_PER_ATOM))
    first_rows = x[:n_mixtures]
    last_rows = x.flip(0)[:n_mixtures]
    atoms[:n_mixtures] = unit_rows(first_rows + 0.5 * last_rows + 1e-3 * atoms[:n_mixtures])
    if n_mixtures < n_atoms:
        return atoms

    rows = Rows(x.numpy())
    one_group = [(torch.arange(n_atoms), rows)]
    settings = Refinement(KSVD_PASSES, batch_size=mini_batch_size(n_atoms), moves=False)
    *_, last_pass = refine(atoms, OMP(sparsity), one_group, settings, seed)
    learned_atoms, _ = last_pass
    sample = rows.sample(numpy_stream(seed, "blending"))
    return blend_copies(learned_atoms, as_one_group(learned_atoms, sample))


def _fit_levels(magnitudes: ndarray, bit_budget: int) -> tuple[Tensor, Tensor]:
    """A codec's ``level_bits`` and ``levels``, for coefficients of these (rows, slots) magnitudes.

    Each slot spends one bit of the budget on the sign, and its other bits on the magnitude.
    """
    n_slots = magnitudes.shape[1]
    # quantisers[slot][bits] has 2**bits levels for that slot's magnitudes.
    quantisers = []
    errors = np.empty((n_slots, MOST_LEVEL_BITS))
    for slot, column in enumerate(magnitudes.T):
        quantisers.append([_lloyd_max(column, 2**bits) for bits in range(MOST_LEVEL_BITS)])
        errors[slot] = [quantiser.mean_squared_error for quantiser in quantisers[slot]]
    magnitude_bits = _allocate_bits(errors, bit_budget - n_slots)
    level_bits = magnitude_bits + 1

    levels = np.empty((n_slots, 2 ** level_bits.max()), np.float32)
    for slot, bits in enumerate(magnitude_bits):
        positive_levels = quantisers[slot][bits].levels
        signed_levels = np.append(positive_levels, -positive_levels)
        levels[slot, : len(signed_levels)] = signed_levels
        levels[slot, len(signed_levels) :] = signed_levels[0]
    return torch.from_numpy(level_bits), torch.from_numpy(levels)


def _allocate_bits(errors: ndarray, n_bits: int) -> ndarray:
    """Each slot's number of bits, when they go one by one to the slot where they save most error.

    ``errors[slot, bits]`` is the slot's error with so many bits. It gets no more than are listed.
    """
    n_slots, n_choices = errors.shape
    savings_of_next_bit = np.full(errors.shape, -np.inf)
    savings_of_next_bit[:, :-1] = errors[:, :-1] - errors[:, 1:]

    slots = np.arange(n_slots)
    bits = np.zeros(n_slots, int)
    for _ in range(min(n_bits, n_slots * (n_choices - 1))):
        best_slot = savings_of_next_bit[slots, bits].argmax()
        bits[best_slot] += 1
    return bits


def _lloyd_max(values: ndarray, n_levels: int) -> _Quantiser:
    """A scalar quantiser by Lloyd's algorithm, which is k-means in one dimension.

    The levels start halfway between the values' quantiles and an even spacing of their range.
    """
    fractions = (np.arange(n_levels) + 0.5) / n_levels
    evenly_spaced = np.interp(fractions, (0, 1), (values.min(), values.max()))
    levels = (np.quantile(values, fractions) + evenly_spaced) / 2

    for _ in range(_LLOYD_STEPS):
        midpoints = (levels[1:] + levels[:-1]) / 2
        nearest = np.searchsorted(midpoints, values)
        sums = np.bincount(nearest, weights=values, minlength=n_levels)
        counts = np.bincount(nearest, minlength=n_levels)
        # A level counts as one of its own values, so one that has no others stays where it is.
        levels = (sums + levels) / (counts + 1)
    return _Quantiser(levels, float(np.mean((values - levels[nearest]) ** 2)))
