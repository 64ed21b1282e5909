"""The dictionary as a torch module."""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from cdl_lightning.base import checks, tensors
from cdl_lightning.base.codes import Codes
from cdl_lightning.base.tensors import as_tensor, chunk_rows, is_traced, unit_rows, working_dtype
from cdl_lightning.coders import BUILT_IN, OMP, Coder, code_with

MAX_NUMBERS = 2**31


def default_sparsity(n_features: int, n_atoms: int) -> int:
    return max(1, min(8, n_features // 4, n_atoms // 2))


class _ToDense(nn.Module):
    def forward(self, codes: Codes) -> Tensor:
        return codes.to_dense()


class DictionaryLayer(nn.Module):
    """Unit atoms, and a coder that writes each row as a sparse sum of them.

    >>> layer = DictionaryLayer.from_atoms(torch.eye(3), coder=OMP(sparsity=1))
    >>> layer.encode(torch.tensor([[0.5, -2.0, 0.0]])).to_dense()
    tensor([[ 0., -2.,  0.]])

    Args:
        n_features: The length of a row.
        n_atoms: The number of atoms; by default twice ``n_features``, from 16 to 1,024.
        coder: By default OMP, with a sparsity of at most 8 that suits the sizes.
        generator: The source of the random start; torch's own by default.
    """

    def __init__(
        self,
        n_features: int,
        n_atoms: int | None = None,
        coder: Coder | None = None,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__()
        n_features = checks.whole("n_features", n_features)
        n_atoms = min(max(2 * n_features, 16), 1024) if n_atoms is None else n_atoms
        shape = checks.whole("n_atoms", n_atoms), n_features
        if n_atoms * n_features > MAX_NUMBERS:
            raise ValueError(f"n_atoms={n_atoms} x {n_features} is over {MAX_NUMBERS:,} numbers")
        self._adopt(unit_rows(torch.randn(shape, generator=generator)), coder)
        self._random_start = _row_checksums(self.weight)

    @classmethod
    def from_atoms(cls, atoms: Any, coder: Coder | None = None) -> Self:
        """A layer with a normalised copy of these rows, of their float type and on their device."""
        atoms = as_tensor(atoms).detach()
        if atoms.ndim != 2 or not atoms.numel():
            raise ValueError(f"atoms must be (n_atoms, n_features), got shape {tuple(atoms.shape)}")
        atoms = atoms if atoms.is_floating_point() else atoms.float()
        tensors.require_finite(atoms, what="atom")
        layer = cls.__new__(cls)
        nn.Module.__init__(layer)
        layer._adopt(unit_rows(atoms).contiguous(), coder)
        return layer

    def _adopt(self, atoms: Tensor, coder: Coder | None) -> None:
        self.n_atoms, self.n_features = atoms.shape
        self.coder = coder or OMP(sparsity=default_sparsity(self.n_features, self.n_atoms))
        if not callable(self.coder) or isinstance(self.coder, type):
            raise TypeError(f"coder must be an object such as OMP(sparsity=8), got {coder!r}")
        if check := getattr(self.coder, "check", None):
            check(self.n_features, self.n_atoms)
        self.weight = nn.Parameter(atoms)
        self.entry = nn.Identity()
        """Every method's rows pass through this, so a forward hook on it sees them all."""
        self.to_dense = _ToDense()
        """The last step of ``forward``, so a forward hook on it sees the compact codes."""
        self._random_start = torch.empty(0, dtype=torch.long)

    @property
    def atoms(self) -> Tensor:
        """``weight`` with unit rows, whatever an optimiser has done to it."""
        return unit_rows(self.weight)

    @property
    def is_random(self) -> bool:
        """Whether the atoms are still the random ones that the layer was made with."""
        return torch.equal(_row_checksums(self.weight).cpu(), self._random_start.cpu())

    @torch.no_grad()
    def set_atoms(self, atoms: Tensor) -> None:
        if atoms.shape != self.weight.shape:
            raise ValueError(f"expected atoms of {self.weight.shape}, got {atoms.shape}")
        self.weight.copy_(unit_rows(atoms))

    @torch.no_grad()
    def renormalise(self) -> None:
        """Undo an optimiser's drift in length, which would slowly lower its effective rate."""
        self.weight.div_(self.weight.norm(dim=1, keepdim=True).clamp_min_(1e-6))

    def forward(self, x: Any, mask: Any = None) -> Tensor:
        """Dense codes, differentiable in the atoms and in ``x``. ``mask`` is True if observed."""
        return self.to_dense(self.sparse(x, mask))

    def encode(self, x: Any, mask: Any = None) -> Codes:
        """Compact codes, with no gradient."""
        x = self.entry(_as_array(x))
        if mask is None and (codes := self._shortcut(x)) is not None:
            return codes
        with torch.no_grad():
            return self._code(x, mask, self.coder)

    def _shortcut(self, x: Any) -> Codes | None:
        """A built-in coder's codes on the weight as it is; None if the usual path must serve."""
        weight = self.weight.detach()
        rows = _as_kernel_rows(x, weight) if type(self.coder) in BUILT_IN else None
        codes = None if rows is None else self.coder.encode_unchecked(rows, weight)
        if codes is None or x.ndim == 2:
            return codes
        return Codes(codes.indices[0], codes.values[0], self.n_atoms)

    def sparse(self, x: Any, mask: Any = None, coder: Coder | None = None) -> Codes:
        """Compact codes whose values carry gradients. ``coder`` stands in for the layer's own."""
        return self._code(self.entry(_as_array(x)), mask, coder or self.coder)

    def _code(self, x: Any, mask: Any, coder: Coder) -> Codes:
        if x.shape[-1:] != (self.n_features,):
            raise ValueError(f"expected rows of {self.n_features} features, got {tuple(x.shape)}")
        if mask is not None:
            mask = tensors.as_mask(mask).to(self.weight.device)
            if mask.shape not in (x.shape, x.shape[-1:]):
                raise ValueError(f"mask has shape {tuple(mask.shape)}, but x has {tuple(x.shape)}")
            mask = mask.expand(x.shape).reshape(-1, self.n_features)
        rows = x.reshape(-1, self.n_features)
        with torch.autocast(self.weight.device.type, enabled=False):
            atoms = unit_rows(self.weight.to(working_dtype(self.weight.dtype)))
            if is_traced() and isinstance(coder, OMP):  # Its operator checks the values.
                codes = code_with(coder, _visible(rows.to(atoms), mask), atoms, mask)
            else:
                codes = Codes.collect(self._code_chunks(rows, atoms, mask, coder), rows.shape[0])
        shape = (*x.shape[:-1], codes.values.shape[1])
        values = codes.values.reshape(shape).to(self.weight.dtype)
        return Codes(codes.indices.reshape(shape), values, self.n_atoms)

    def _code_chunks(
        self, rows: Any, atoms: Tensor, mask: Tensor | None, coder: Coder
    ) -> Iterator[Codes]:
        step = 4 * chunk_rows(self.n_features, least=self.n_atoms)  # Each call prepares the atoms.
        for start in range(0, max(rows.shape[0], 1), step):
            x = as_tensor(rows[start : start + step]).to(atoms).contiguous()
            seen = None if mask is None else mask[start : start + step].contiguous()
            x = _visible(x, seen)
            tensors.require_finite(x, first_row=start)
            yield code_with(coder, x, atoms, seen)

    def decode(self, codes: Codes | Any) -> Tensor:
        """The rows that dense or compact codes stand for."""
        codes = codes if isinstance(codes, Codes) else as_tensor(codes).to(self.weight)
        width = codes.n_atoms if isinstance(codes, Codes) else codes.shape[-1]
        if width != self.n_atoms:
            raise ValueError(f"the codes are for {width} atoms, but the layer has {self.n_atoms}")
        return codes.decode(self.atoms) if isinstance(codes, Codes) else codes @ self.atoms

    def extra_repr(self) -> str:
        return f"n_features={self.n_features}, n_atoms={self.n_atoms}, coder={self.coder!r}"


def _row_checksums(weight: Tensor) -> Tensor:
    """The same on any device, and after a cast to float64."""
    return weight.detach().float().view(torch.int32).sum(1)


def _as_array(x: Any) -> Any:
    """A dense tensor, a NumPy array, or a SciPy matrix whose rows can be sliced."""
    if isinstance(x, Tensor):
        return x if x.layout == torch.strided else x.to_dense()
    return x.tocsr() if tensors.is_sparse(x) else np.asarray(x)


def _visible(x: Tensor, mask: Tensor | None) -> Tensor:
    return x if mask is None else torch.where(mask, x, 0)


def _as_kernel_rows(x: Any, weight: Tensor) -> Tensor | None:
    """One row or several as a matrix, if a compiled kernel can read them and the atoms in place."""
    if is_traced() or tensors.is_sparse(x) or x.ndim > 2 or x.shape[-1:] != weight.shape[1:]:
        return None
    if isinstance(x, np.ndarray):
        if not (x.flags.carray and x.dtype in (np.float32, np.float64)):
            return None
        x = torch.from_numpy(x)
    if x.dtype != weight.dtype or x.dtype != working_dtype(x.dtype):
        return None
    if not (x.is_cpu and weight.is_cpu and x.is_contiguous() and weight.is_contiguous()):
        return None
    return x.detach() if x.ndim == 2 else x.detach()[None]
