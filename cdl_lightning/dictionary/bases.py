"""The classical bases, as unit atoms in rows.

A ``size`` is a signal's length, or the sides of a patch such as ``(8, 8)``. A patch's atoms are
flattened, and each is a product of one atom for each side.
"""

import functools
import math
from collections import deque
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.base import checks
from cdl_lightning.base.tensors import as_real_or_complex, as_tensor, require_finite, unit_rows

Size = int | Sequence[int]


def identity(size: Size, dtype: torch.dtype = torch.float32) -> Tensor:
    """The standard basis: one spike for each entry.

    >>> import cdl_lightning as cdl
    >>> cdl.bases.identity(2)
    tensor([[1., 0.],
            [0., 1.]])

    Args:
        size: A length, or the sides of a patch.
        dtype: The float type of the atoms.
    """
    return _separable(np.eye, size, dtype)


def fourier(size: Size, dtype: torch.dtype = torch.float32, *, complex: bool = False) -> Tensor:
    """The orthonormal real Fourier basis: a constant, then each frequency's cosine and sine.

    >>> import torch
    >>> import cdl_lightning as cdl
    >>> basis = cdl.bases.fourier(8)
    >>> torch.allclose(basis @ basis.T, torch.eye(8), atol=1e-6)
    True

    Args:
        size: A length, or the sides of a patch.
        dtype: The float type of the atoms.
        complex: Give the waves ``exp(2 pi i k t / length)`` instead, in the order of NumPy's FFT
            and the precision of ``dtype``. A complex ``dtype`` does the same.
    """
    if complex or dtype.is_complex:
        return _separable(lambda length: np.fft.ifft(np.eye(length)), size, dtype)

    def atoms_of_side(length: int) -> ndarray:
        waves = np.fft.rfft(np.eye(length), axis=0)
        cosines_and_sines = np.stack([waves.real, -waves.imag], axis=1).reshape(-1, length)
        # Two sines vanish: row 1 at frequency 0, and for an even length the last row.
        return np.delete(cosines_and_sines, 1, axis=0)[:length]

    return _separable(atoms_of_side, size, dtype)


def dct(size: Size, n_atoms: int | None = None, dtype: torch.dtype = torch.float32) -> Tensor:
    """The orthonormal DCT-II, or an overcomplete DCT with cosines at finer steps of frequency.

    Along a side of n entries with K atoms, atom k is ``cos(pi k (t + 1/2) / K)`` for t below n, at
    unit length. All but the constant atom have their mean removed first.

    >>> import cdl_lightning as cdl
    >>> cdl.bases.dct((8, 8), n_atoms=256).shape
    torch.Size([256, 64])

    Args:
        size: A length, or the sides of a patch.
        n_atoms: By default as many as an atom has entries. More are spread evenly over the sides.
        dtype: The float type of the atoms.
    """
    from scipy import fft

    sides = _sides(size)
    oversampling = 1.0
    if n_atoms is not None:
        checks.whole("n_atoms", n_atoms, least=math.prod(sides))
        oversampling = (n_atoms / math.prod(sides)) ** (1 / len(sides))
        n_possible = math.prod(round(side * oversampling) for side in sides)
        if n_possible != n_atoms:
            raise ValueError(f"n_atoms={n_atoms} does not spread over {size}: try {n_possible}")

    def atoms_of_side(length: int) -> ndarray:
        waves = fft.dct(np.eye(length), n=round(length * oversampling), axis=0)
        if length > 1:  # Only the first, constant atom keeps a mean.
            waves[1:] -= waves[1:].mean(1, keepdims=True)
        return waves

    return _separable(atoms_of_side, size, dtype)


def haar(size: Size, dtype: torch.dtype = torch.float32) -> Tensor:
    """The orthonormal Haar basis, coarse to fine.

    >>> import cdl_lightning as cdl
    >>> cdl.bases.haar(4)[:2]
    tensor([[ 0.5000,  0.5000,  0.5000,  0.5000],
            [ 0.5000,  0.5000, -0.5000, -0.5000]])

    Args:
        size: A length, or the sides of a patch. Any length works, as odd spans split unevenly.
        dtype: The float type of the atoms.
    """

    def atoms_of_side(length: int) -> ndarray:
        atoms = [np.ones(length)]
        spans = deque([(0, length)])
        while spans:
            start, stop = spans.popleft()
            if stop - start < 2:
                continue
            middle = (start + stop) // 2
            wavelet = np.zeros(length)
            wavelet[start:middle] = 1 / (middle - start)
            wavelet[middle:stop] = -1 / (stop - middle)
            atoms.append(wavelet)
            spans.extend([(start, middle), (middle, stop)])
        return np.stack(atoms)

    return _separable(atoms_of_side, size, dtype)


def gabor(
    size: Size, hop: int | None = None, dtype: torch.dtype = torch.float32, *, complex: bool = False
) -> Tensor:
    """Cosines and sines under Gaussian windows: a frame that is about twice overcomplete.

    An atom with the centre c and the frequency w is ``exp(-2 ((t - c) / hop)^2) cos(w (t - c))``,
    or the same with a sine, at unit length. The frequencies are the multiples of ``pi / hop``.

    >>> import cdl_lightning as cdl
    >>> cdl.bases.gabor(64).shape
    torch.Size([128, 64])

    Args:
        size: A length, or the sides of a patch.
        hop: The distance between the windows, whose sigma is ``hop / 2``. By default it is near
            the root of the length.
        dtype: The float type of the atoms.
        complex: Give as many complex waves instead, of positive and negative frequencies, in the
            precision of ``dtype``. A complex ``dtype`` does the same.
    """

    def atoms_of_side(length: int) -> ndarray:
        spacing = max(1, round(math.sqrt(length))) if hop is None else checks.whole("hop", hop)
        centres = np.arange(min(spacing, length) // 2, length + spacing // 2, spacing)
        frequencies = np.pi * np.arange(2 * spacing) / spacing

        # The arrays' axes are (window, frequency, time).
        offsets = np.arange(length) - centres[:, None, None]
        phases = offsets * frequencies[:, None]
        if complex or dtype.is_complex:
            waves = np.exp(1j * phases)
        else:  # The frequencies beyond pi repeat the others, and the sines at 0 and pi vanish.
            cosines = np.cos(phases[:, : spacing + 1])
            waves = np.concatenate([cosines, np.sin(phases[:, 1:spacing])], axis=1)
        windows = np.exp(-2 * (offsets / spacing) ** 2)
        return (waves * windows).reshape(-1, length)

    return _separable(atoms_of_side, size, dtype)


def _separable(atoms_of_side: Callable[[int], ndarray], size: Size, dtype: torch.dtype) -> Tensor:
    """Unit atoms for ``size``: the Kronecker product of the 1-D atoms for each of its sides."""
    factors = [atoms_of_side(side) for side in _sides(size)]
    atoms = functools.reduce(np.kron, factors)
    if np.iscomplexobj(atoms):
        dtype = torch.promote_types(dtype, torch.complex64)
    return unit_rows(torch.from_numpy(atoms)).to(dtype)


def _sides(size: Size) -> list[int]:
    """``size`` as a checked list of lengths."""
    sides = size if isinstance(size, Sequence) else [size]
    return [checks.whole("size", side) for side in sides]


def pca(x: object, n_atoms: int | None = None, dtype: torch.dtype = torch.float32) -> Tensor:
    """The principal axes of some samples about their mean, the strongest first.

    >>> import cdl_lightning as cdl
    >>> cdl.bases.pca([[0.0, 0.0], [3.0, 4.0], [6.0, 8.0]], n_atoms=1).abs()
    tensor([[0.6000, 0.8000]])

    Args:
        x: Two or more rows, or a stack of images.
        n_atoms: The number of axes; by default all.
        dtype: The float type of the atoms.
    """
    rows = as_tensor(x, torch.float64).detach()
    if rows.ndim < 2 or len(rows) < 2:
        raise ValueError(f"pca needs two or more rows, got shape {tuple(rows.shape)}")
    rows = rows.flatten(1)
    require_finite(rows)
    n_rows, n_features = rows.shape
    n_axes = n_features if n_atoms is None else checks.whole("n_atoms", n_atoms)
    if n_axes > n_features:
        raise ValueError(f"n_atoms={n_atoms} cannot exceed n_features={n_features} for pca")

    # Only the full decomposition has more axes than there are rows.
    svd = torch.linalg.svd(rows - rows.mean(0), full_matrices=n_axes > n_rows)
    return svd.Vh[:n_axes].to(dtype)


def union(*bases: object) -> Tensor:
    """The atoms of all ``bases``, one after another. All must have the same number of entries.

    >>> import cdl_lightning as cdl
    >>> cdl.bases.union(cdl.bases.dct(16), cdl.bases.haar(16)).shape
    torch.Size([32, 16])
    """
    parts = [as_real_or_complex(basis) for basis in bases]
    atom_shapes = [part.shape[1:] for part in parts]
    if len(set(atom_shapes)) != 1 or parts[0].ndim != 2:
        raise ValueError(f"a union needs atoms of one length, got {atom_shapes}")
    return torch.cat(parts)


# The bases whose number of atoms follows from the size.
_FIXED_BASES: dict[str, Callable[[Size], Tensor]] = {
    "fourier": fourier,
    "gabor": gabor,
    "haar": haar,
    "identity": identity,
}
NAMES = sorted(["dct", "pca", *_FIXED_BASES])


def by_name(name: str, size: Size, rows: object, n_atoms: int | None = None) -> Tensor:
    """A basis such as "dct", or a union such as "dct+haar".

    >>> import cdl_lightning as cdl
    >>> cdl.bases.by_name("dct+haar", size=(4, 4), rows=None).shape
    torch.Size([32, 16])

    Args:
        name: "dct", "fourier", "gabor", "haar", "identity" or "pca", or several joined by "+".
        size: A length, or the sides of a patch.
        rows: The samples whose principal axes "pca" stands for.
        n_atoms: If given, the number of atoms that the result must have. Only "dct" or "pca" on its
            own adapts to it.
    """
    names = [checks.one_of("a basis", part.strip(), *NAMES) for part in name.lower().split("+")]
    n_atoms_of_part = n_atoms if len(names) == 1 else None
    parts = []
    for part_name in names:
        if part_name == "pca":
            parts.append(pca(rows, n_atoms_of_part))
        elif part_name == "dct":
            parts.append(dct(size, n_atoms_of_part))
        else:
            parts.append(_FIXED_BASES[part_name](size))

    atoms = union(*parts)
    if n_atoms is not None and n_atoms != len(atoms):
        raise ValueError(f"{name!r} has {len(atoms)} atoms at this size, but n_atoms={n_atoms}")
    return atoms
