"""Orthogonal matching pursuit."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from cdl_lightning.base import checks
from cdl_lightning.base.codes import Codes, in_chunks
from cdl_lightning.coders.base import Coder
from cdl_lightning.coders.gradient import with_gradient


@dataclass
class OMP(Coder):
    """Minimises ``||x - z D||`` greedily, refitting every coefficient after each new atom.

    Choose it when a row should use a known, small number of atoms. A row stops at ``sparsity``
    or at ``tolerance``, whichever comes first, or when no atom can lower its residual.

    Args:
        sparsity: The most atoms that a row may use.
        tolerance: The residual's norm (not its square) over the visible entries.
        backend: "auto" is the compiled kernel on a CPU and "torch" on any other device.
    """

    sparsity: int | None = None
    tolerance: float | None = None
    backend: Literal["auto", "numba", "torch", "triton"] = "auto"

    def __post_init__(self) -> None:
        if self.sparsity is None and self.tolerance is None:
            raise ValueError("OMP needs a sparsity, a tolerance, or both")
        if self.sparsity is not None:
            self.sparsity = checks.whole("sparsity", self.sparsity)
        if self.tolerance is not None:
            self.tolerance = checks.within("tolerance", self.tolerance)
        checks.one_of("backend", self.backend, "auto", "numba", "torch", "triton")

    def check(self, n_features: int, n_atoms: int) -> None:
        for name, limit in (("n_atoms", n_atoms), ("n_features", n_features)):
            if self.sparsity is not None and self.sparsity > limit:
                raise ValueError(f"sparsity={self.sparsity} cannot exceed {name}={limit}")

    def __call__(self, signals: Tensor, atoms: Tensor, mask: Tensor | None = None) -> Codes:
        solve = self._kernel(signals.device.type)
        width = min(self.sparsity or len(atoms), *atoms.shape)
        x, dictionary = signals.detach().contiguous(), atoms.detach().contiguous()

        def code(rows: Tensor, seen: Tensor | None) -> Codes:
            return Codes(*solve(rows, dictionary, seen, width, self.tolerance), len(atoms))

        # With only a tolerance, rows are given every slot, and the unused ones are cut off.
        codes = code(x, mask) if self.sparsity else in_chunks(code, x, mask, width)
        return with_gradient(codes, signals, atoms, mask)

    def _kernel(self, device: str) -> Callable[..., tuple[Tensor, Tensor]]:
        if self.backend == "triton":
            from cdl_lightning.kernels.omp_triton import omp
        elif self.backend == "torch" or (self.backend == "auto" and device != "cpu"):
            from cdl_lightning.kernels.omp_torch import omp
        elif device == "cpu":
            from cdl_lightning.kernels.omp_cpu import omp
        else:
            raise ValueError(f"backend='numba' runs on the CPU, but the signals are on {device}")
        return omp
