"""Packed codes and their scan. A code is a weight, and slots of an atom and a quantised value."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.base.codes import Codes
from cdl_lightning.coders import OMP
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
        return (
            Codes(torch.from_numpy(atoms), values, len(self.atoms)).decode(self.atoms) + self.mean
        )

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
                    packed.scan_one(codes[start:stop], *given, table.ravel(), start, *best)
                else:
                    packed.scan_many(codes[start:stop], *given, table, room, start, *best)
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
