"""Learning a codec: its atoms, its number of slots, and the bits and levels of each."""

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.base.seeds import numpy_stream, torch_stream
from cdl_lightning.base.tensors import unit_rows
from cdl_lightning.coders import OMP
from cdl_lightning.data.rows import Rows
from cdl_lightning.dictionary.ksvd import Refinement, mini_batch_size, refine
from cdl_lightning.dictionary.starts import blend_copies
from cdl_lightning.search.codec import MOST_LEVEL_BITS, WEIGHT_BITS, Codec, by_size

_MOST_ATOM_BITS, _MOST_NUMBERS = 12, 2**23
# Candidates for the mean number of bits in a slot's level. Wide rows do best with few.
_VALUE_BITS = (2.3, 3.5, 5.5, 8)
_JUDGING_ROWS = 600


def learn_codec(x: Tensor, n_bytes: int, seed: int) -> tuple[Codec, ndarray]:
    """A codec for these unit rows, and its coding errors on those that were held out."""
    x = x[numpy_stream(seed, "order").permutation(len(x))]
    mean, n_held = x.mean(0), min(_JUDGING_ROWS, len(x) // 10)
    most = min(len(x) * 0.6, _MOST_NUMBERS / x.shape[1], 64 * x.shape[1])
    atom_bits = int(np.clip(np.log2(most), 6, _MOST_ATOM_BITS))
    room, widest = 8 * n_bytes - WEIGHT_BITS, min(x.shape[1], 2**atom_bits)
    counts = sorted({int(np.clip(room / (atom_bits + bits), 1, widest)) for bits in _VALUE_BITS})
    atoms = _atoms(x[n_held:] - mean, 2**atom_bits, int(np.clip(counts[-1] // 3, 1, 16)), seed)
    # Training rows get sparser codes than new rows. Both will be stored, so both set the levels.
    judged = x[: max(n_held + n_held // 3, min(len(x), 100))]
    codecs = []
    for n_slots in counts:
        values = by_size(OMP(n_slots)(judged - mean, atoms)).values.abs().numpy()
        codecs.append(Codec(n_bytes, mean, atoms, *_levels(values, room - n_slots * atom_bits)))
    best = min(codecs, key=lambda c: float((c.decode(*c.choose(judged)) - judged).norm()))
    return best, best.errors(best.encode(x[:n_held]))


def _atoms(x: Tensor, count: int, sparsity: int, seed: int) -> Tensor:
    """K-SVD from mixtures of rows. With too few rows, random atoms fill up the mixtures."""
    atoms = unit_rows(torch.randn(count, x.shape[1], generator=torch_stream(seed, "atoms")))
    mixed = min(count, int(len(x) / 1.5))
    atoms[:mixed] = unit_rows(x[:mixed] + 0.5 * x.flip(0)[:mixed] + 1e-3 * atoms[:mixed])
    if mixed < count:
        return atoms
    rows, settings = Rows(x.numpy()), Refinement(4, batch_size=mini_batch_size(count), refill=False)
    *_, (atoms, _) = refine(atoms, OMP(sparsity), [(torch.arange(count), rows)], settings, seed)
    return blend_copies(atoms, rows.sample(numpy_stream(seed, "blending")))


def _levels(sizes: ndarray, n_bits: int) -> tuple[Tensor, Tensor]:
    """Each slot has a bit for its sign. The others go, one by one, where they save most error."""
    fits = [[_lloyd(column, 2**bits) for bits in range(MOST_LEVEL_BITS)] for column in sizes.T]
    errors = np.array([[error for _, error in slot] for slot in fits])
    gains = np.pad(-np.diff(errors), ((0, 0), (0, 1)), constant_values=-np.inf)
    slots, spent = np.arange(len(fits)), np.zeros(len(fits), int)
    for _ in range(min(n_bits - len(fits), (MOST_LEVEL_BITS - 1) * len(fits))):
        spent[gains[slots, spent].argmax()] += 1
    levels = np.empty((len(fits), 2 << spent.max()), np.float32)
    for k, own in enumerate(fits[k][spent[k]][0] for k in slots):
        levels[k], levels[k, : 2 * len(own)] = own[0], np.append(own, -own)
    return torch.from_numpy(spent + 1), torch.from_numpy(levels)


def _lloyd(values: ndarray, count: int) -> tuple[ndarray, float]:
    """The levels of a Lloyd-Max quantiser of ``values``, and its mean squared error."""
    share = (np.arange(count) + 0.5) / count
    levels = (
        np.quantile(values, share) + np.interp(share, (0, 1), (values.min(), values.max()))
    ) / 2
    for _ in range(8):
        nearest = np.searchsorted((levels[1:] + levels[:-1]) / 2, values)
        levels = (np.bincount(nearest, values, count) + levels) / (
            np.bincount(nearest, None, count) + 1
        )
    return levels, float(np.mean((values - levels[nearest]) ** 2))
