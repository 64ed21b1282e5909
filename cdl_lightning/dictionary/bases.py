"""The classical bases. Each comes as float32 unless another ``dtype`` is asked for."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.base import checks
from cdl_lightning.base.tensors import as_tensor, require_finite, unit_rows

Size = int | Sequence[int]


def _sides(size: Size) -> list[int]:
    return [checks.whole("size", side) for side in (size if isinstance(size, Sequence) else [size])]


def _separable(one: Callable[[int], ndarray], size: Size, dtype: torch.dtype) -> Tensor:
    atoms = functools.reduce(np.kron, map(one, _sides(size)))
    return unit_rows(torch.from_numpy(atoms)).to(dtype)


def identity(size: Size, dtype: torch.dtype = torch.float32) -> Tensor:
    """Spikes."""
    return _separable(np.eye, size, dtype)


def fourier(size: Size, dtype: torch.dtype = torch.float32) -> Tensor:
    """The orthonormal real Fourier basis: a constant, then each frequency's cosine and sine."""

    def one(n: int) -> ndarray:
        waves = np.fft.rfft(np.eye(n), axis=0)
        pairs = np.stack([waves.real, -waves.imag], axis=1).reshape(-1, n)
        return np.delete(pairs, 1, axis=0)[:n]  # The sines at 0 and at the Nyquist rate vanish.

    return _separable(one, size, dtype)


def dct(size: Size, n_atoms: int | None = None, dtype: torch.dtype = torch.float32) -> Tensor:
    """The orthonormal DCT-II; with more atoms, cosines at finer steps of frequency, mean-free.

    >>> dct((8, 8), n_atoms=256).shape
    torch.Size([256, 64])
    """
    from scipy import fft

    sides, stretch = _sides(size), 1.0
    if n_atoms is not None:
        checks.whole("n_atoms", n_atoms, least=math.prod(sides))
        stretch = (n_atoms / math.prod(sides)) ** (1 / len(sides))
        if (count := math.prod(round(side * stretch) for side in sides)) != n_atoms:
            raise ValueError(f"n_atoms={n_atoms} does not spread over {size}: try {count}")

    def one(n: int) -> ndarray:
        waves = fft.dct(np.eye(n), n=round(n * stretch), axis=0)
        if n > 1:
            waves[1:] -= waves[1:].mean(1, keepdims=True)
        return waves

    return _separable(one, size, dtype)


def haar(size: Size, dtype: torch.dtype = torch.float32) -> Tensor:
    """The orthonormal Haar basis, coarse to fine. Any length works: odd spans split unevenly."""

    def one(n: int) -> ndarray:
        atoms, spans = [np.ones(n)], [(0, n)]
        for start, stop in spans:  # The list grows as spans are halved.
            if stop - start > 1:
                middle, step = (start + stop) // 2, np.zeros(n)
                step[start:middle], step[middle:stop] = 1 / (middle - start), -1 / (stop - middle)
                atoms.append(step)
                spans += [(start, middle), (middle, stop)]
        return np.stack(atoms)

    return _separable(one, size, dtype)


def gabor(size: Size, hop: int | None = None, dtype: torch.dtype = torch.float32) -> Tensor:
    """Cosines and sines under Gaussian windows ``hop`` apart: a frame, about twice overcomplete.

    The window's sigma is ``hop / 2``; by default ``hop`` is near the root of the length.
    """

    def one(n: int) -> ndarray:
        step = max(1, round(math.sqrt(n))) if hop is None else checks.whole("hop", hop)
        offsets = np.arange(n) - np.arange(min(step, n) // 2, n + step // 2, step)[:, None]
        phases = offsets[:, None] * (np.pi * np.arange(step + 1) / step)[:, None]
        waves = np.concatenate([np.cos(phases), np.sin(phases[:, 1:-1])], axis=1)
        return (waves * np.exp(-2 * (offsets[:, None] / step) ** 2)).reshape(-1, n)

    return _separable(one, size, dtype)


def pca(x: Any, n_atoms: int | None = None, dtype: torch.dtype = torch.float32) -> Tensor:
    """The principal axes of rows (or of a stack of images) about their mean, strongest first."""
    rows = as_tensor(x, torch.float64).detach()
    if rows.ndim < 2 or len(rows) < 2:
        raise ValueError(f"pca needs two or more rows, got shape {tuple(rows.shape)}")
    rows = rows.flatten(1)
    require_finite(rows)
    if n_atoms is not None and checks.whole("n_atoms", n_atoms) > rows.shape[1]:
        raise ValueError(f"n_atoms={n_atoms} cannot exceed n_features={rows.shape[1]} for pca")
    complete = (n_atoms or rows.shape[1]) > len(rows)
    return torch.linalg.svd(rows - rows.mean(0), full_matrices=complete).Vh[:n_atoms].to(dtype)


def union(*bases: Any) -> Tensor:
    """The atoms of all ``bases``, one after another."""
    parts = [as_tensor(basis) for basis in bases]
    if not parts or any(part.ndim != 2 or part.shape[1] != parts[0].shape[1] for part in parts):
        raise ValueError(f"a union needs atoms of one length, got {[p.shape[1:] for p in parts]}")
    return torch.cat(parts)


_FIXED: dict[str, Any] = {"fourier": fourier, "gabor": gabor, "haar": haar, "identity": identity}
NAMES = sorted(["dct", "pca", *_FIXED])


def by_name(name: str, size: Size, rows: Any, n_atoms: int | None = None) -> Tensor:
    """A basis such as "dct", or a union such as "dct+haar". "pca" is that of ``rows``."""
    parts = [checks.one_of("a basis", part.strip(), *NAMES) for part in name.lower().split("+")]
    count = n_atoms if len(parts) == 1 else None

    def build(part: str) -> Tensor:
        if part == "pca":
            return pca(rows, count)
        return dct(size, count) if part == "dct" else _FIXED[part](size)

    atoms = union(*map(build, parts))
    if n_atoms not in (None, len(atoms)):
        raise ValueError(f"{name!r} has {len(atoms)} atoms at this size, but n_atoms={n_atoms}")
    return atoms
