"""Packed codes: learning, choosing and scanning them.

A code is a weight, and slots of an atom and a quantised value.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.base.codes import Codes
from cdl_lightning.base.seeds import numpy_stream, torch_stream
from cdl_lightning.base.tensors import unit_rows
from cdl_lightning.coders import OMP
from cdl_lightning.data.rows import Rows
from cdl_lightning.dictionary.groups import blend_copies
from cdl_lightning.dictionary.minibatch import Refinement, mini_batch_size
from cdl_lightning.dictionary.passes import refine
from cdl_lightning.kernels import packed, products, threads
from cdl_lightning.kernels.simd import BYTES, aligned

# What a row's first byte stands for: 0.26 to 3.8, and finest near 1, where exact codes are.
WEIGHTS = np.exp(0.02 * np.sinh(np.linspace(-4.9, 4.9, 256))).astype(np.float32)
WEIGHT_BITS, MOST_LEVEL_BITS = 8, 8
# A row's weight is cosine(code, row) ** _CAUTION / |code|, so badly coded rows score lower.
_CAUTION = 0.7
_SWEEPS, _SPAN = 2, 2**14
# Queries are scanned for in batches, unless there are fewer than _FEW.
_BATCH, _FEW = packed.QUERY_VECTORS * BYTES // 4, 3
_MOST_ATOM_BITS, _MOST_NUMBERS = 12, 2**23
# Candidates for the mean number of bits in a slot's level. Wide rows do best with few.
_VALUE_BITS = (2.3, 3.5, 5.5, 8)
_JUDGING_ROWS = 600


@dataclass(frozen=True, eq=False)
class Codec:
    """A row is about ``mean + sum(levels[k, pick[k]] * atoms[atom[k]] for k in slots)``."""

    n_bytes: int
    mean: Tensor
    atoms: Tensor
    level_bits: Tensor
    """The number of bits in each slot's level."""
    levels: Tensor
    """(slots, most levels), signed. A slot with fewer repeats its first."""

    def __post_init__(self) -> None:
        """Check every size here, because the kernels check no bounds."""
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
        """Each slot's first byte, shift, mask and level bits, for ``kernels.packed``."""
        bits = self.level_bits.numpy()
        widths = bits + self.atom_bits
        offsets = WEIGHT_BITS + widths.cumsum() - widths
        first = np.minimum(offsets // 8, self.n_bytes - 4)
        return np.stack([first, offsets - 8 * first, 2**widths - 1, bits], 1).astype(np.uint32)

    @cached_property
    def table(self) -> Tensor:
        """The atoms and then the mean, with which a query is multiplied."""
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

    def errors(self, codes: ndarray) -> ndarray:
        """Each row's coding error, 1 - cosine(code, row) ** 2, recovered from its weight."""
        return 1 - np.linalg.norm(self.unpack(codes), axis=1).clip(1e-2, 1) ** (2 / _CAUTION)

    def unpack(self, codes: ndarray) -> ndarray:
        """The weighted rows whose products with a query are their scores."""
        first, shift, mask, bits = self.fields.T.astype(np.int64)
        words = np.ascontiguousarray(codes[:, first[:, None] + np.arange(4)]).view("<u4")[..., 0]
        slots = words >> shift & mask
        return self.decode(slots >> bits, slots % 2**bits).numpy() * WEIGHTS[codes[:, :1]]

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
        codes = Codes(torch.from_numpy(atoms), values, len(self.atoms))
        return codes.decode(self.atoms) + self.mean

    def best_rows(self, codes: ndarray, queries: Tensor, k: int) -> tuple[ndarray, ndarray]:
        """Each query's k highest scores and their rows, best first."""
        scores, rows = np.empty((len(queries), k), np.float32), np.empty((len(queries), k), int)
        size = _BATCH if len(queries) >= _FEW else 1
        for own in (slice(start, start + size) for start in range(0, len(queries), size)):
            inner = (
                np.einsum("af,qf->aq", self.table.numpy(), queries[own].numpy())
                if size == 1
                else (self.table @ queries[own].T).numpy()
            )
            scores[own], rows[own] = ranked(*self._scan(codes, inner, size, k), k)
        return scores, rows

    def _scan(self, codes: ndarray, inner: ndarray, size: int, k: int) -> tuple[ndarray, ndarray]:
        """Each thread's best rows, side by side. ``inner`` is the table times the queries."""
        n_queries, table, found = inner.shape[1], aligned((len(inner), size), inner.dtype), []
        table[:, :n_queries], table[:, n_queries:] = inner, 0
        given = self.fields, self.levels.numpy(), WEIGHTS

        def work(spans: threads.Spans) -> None:
            best = np.full((n_queries, k), -np.inf, np.float32), np.full((n_queries, k), -1)
            room = np.full((2, size), np.inf, np.float32)
            room[0, :n_queries] = -np.inf
            for start, stop in spans:
                if size == 1:
                    packed.scan_one(codes[start:stop], given, table.ravel(), start, best)
                else:
                    packed.scan_many(codes[start:stop], given, table, room, start, best)
            found.append(best)

        threads.share(work, len(codes), _SPAN, cost=10 * len(codes) * len(self.fields))
        return np.hstack([scores for scores, _ in found]), np.hstack([rows for _, rows in found])


def ranked(scores: ndarray, rows: ndarray, k: int) -> tuple[ndarray, ndarray]:
    """The k best of each query's candidates. Ties go to the earlier row."""
    order = np.lexsort((rows, -scores))[:, :k]
    return np.take_along_axis(scores, order, 1), np.take_along_axis(rows, order, 1)


def by_size(codes: Codes) -> Codes:
    order = codes.values.abs().argsort(dim=1, descending=True, stable=True)
    return Codes(codes.indices.gather(1, order), codes.values.gather(1, order), codes.n_atoms)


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
    rows, settings = Rows(x.numpy()), Refinement(4, batch_size=mini_batch_size(count), moves=False)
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
    evenly = np.interp(share, (0, 1), (values.min(), values.max()))
    levels = (np.quantile(values, share) + evenly) / 2
    for _ in range(8):
        nearest = np.searchsorted((levels[1:] + levels[:-1]) / 2, values)
        sums, sizes = np.bincount(nearest, values, count), np.bincount(nearest, None, count)
        levels = (sums + levels) / (sizes + 1)
    return levels, float(np.mean((values - levels[nearest]) ** 2))
