"""The greedy coders: orthogonal matching pursuit, and plain matching pursuit."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from cdl_lightning.base import checks
from cdl_lightning.base.codes import Codes, in_chunks
from cdl_lightning.base.tensors import is_traced
from cdl_lightning.coders import backends
from cdl_lightning.coders.base import Coder, with_gradient
from cdl_lightning.kernels import omp_torch
from cdl_lightning.kernels.omp_torch import inverse_visible_norms, rounding_noise


@dataclass
class OMP(Coder):
    """Minimises ``||x - z D||`` greedily, refitting every coefficient after each new atom.

    Choose it when a row should use a known, small number of atoms. A row stops at ``sparsity``
    or at ``tolerance``, whichever comes first, or when no atom can lower its residual.

    Args:
        sparsity: The most atoms that a row may use.
        tolerance: The residual's norm (not its square) over the visible entries.
        backend: "auto" is the compiled kernel on a CPU and "torch" on any other device.
        non_negative: Keep every value above zero, so that an atom means just one thing.
    """

    sparsity: int | None = None
    tolerance: float | None = None
    backend: Literal["auto", "numba", "torch", "triton"] = "auto"
    non_negative: bool = False

    def __post_init__(self) -> None:
        if self.sparsity is None and self.tolerance is None:
            raise ValueError("OMP needs a sparsity, a tolerance, or both")
        if self.sparsity is not None:
            self.sparsity = checks.whole("sparsity", self.sparsity)
        if self.tolerance is not None:
            self.tolerance = checks.within("tolerance", self.tolerance)
        checks.one_of("backend", self.backend, "auto", "numba", "torch", "triton")
        self.non_negative = bool(checks.one_of("non_negative", self.non_negative, False, True))

    def check(self, n_features: int, n_atoms: int) -> None:
        for name, limit in (("n_atoms", n_atoms), ("n_features", n_features)):
            if self.sparsity is not None and self.sparsity > limit:
                raise ValueError(f"sparsity={self.sparsity} cannot exceed {name}={limit}")

    def __call__(self, signals: Tensor, atoms: Tensor, mask: Tensor | None = None) -> Codes:
        n_atoms, n_features = atoms.shape
        sparsity = min(self.sparsity or n_atoms, n_atoms, n_features)
        rules = omp_torch.Rules(sparsity, self.tolerance, not self.non_negative)
        if is_traced() and torch.onnx.is_in_onnx_export():
            if self.non_negative:
                raise ValueError("non-negative OMP takes a varying number of steps: ONNX cannot")
            return Codes(*omp_torch.pursue(signals, atoms, mask, rules), n_atoms)
        if is_traced():
            indices, values = backends.traced_omp(signals, atoms, mask, *rules, self.backend)
            return Codes(indices, values, n_atoms)
        x, dictionary = signals.detach(), atoms.detach()

        def code(rows: Tensor, seen: Tensor | None) -> Codes:
            return backends.omp(rows, dictionary, seen, rules, self.backend)

        # With only a tolerance, rows are given every slot, and the unused ones are cut off.
        codes = code(x, mask) if self.sparsity else in_chunks(code, x, mask, sparsity)
        return with_gradient(codes, signals, atoms, mask)

    def encode_unchecked(self, x: Tensor, weight: Tensor) -> Codes | None:
        """The codes on ``weight``'s unit rows, with no checks or copies ahead; or None."""
        if not (self.sparsity and self.backend in ("auto", "numba") and not self.non_negative):
            return None
        return backends.module_of("numba").from_weight(x, weight, self.sparsity, self.tolerance)


@dataclass
class MatchingPursuit(Coder):
    """Takes the best-matching atom out of the residual, ``n_iter`` times; atoms may repeat.

    Earlier coefficients are not refitted, so for the same atoms the error is above OMP's.
    Choose it for its simple, well-conditioned gradients.
    """

    n_iter: int = 10

    def __post_init__(self) -> None:
        self.n_iter = checks.whole("n_iter", self.n_iter)

    def __call__(self, signals: Tensor, atoms: Tensor, mask: Tensor | None = None) -> Codes:
        return in_chunks(lambda x, seen: self._code(x, atoms, seen), signals, mask, len(atoms))

    def _code(self, residual: Tensor, atoms: Tensor, mask: Tensor | None) -> Codes:
        weights = None if mask is None else inverse_visible_norms(atoms.detach(), mask)
        floor = rounding_noise(atoms) * residual.detach().abs().amax(1)
        chosen, values = [], []
        for _ in range(self.n_iter):
            with torch.no_grad():
                scores = (residual @ atoms.T).abs_()
                score, best = (scores if weights is None else scores.mul_(weights)).max(1)
            atom = F.embedding(best, atoms) if mask is None else F.embedding(best, atoms) * mask
            square = torch.where(score > floor, atom.square().sum(1), torch.inf)
            value = (residual * atom).sum(1) / square
            residual = residual - value[:, None] * atom
            chosen.append(best)
            values.append(value)
        # Going through dense codes gives an atom that was chosen twice a single slot.
        repeating = Codes(torch.stack(chosen, 1), torch.stack(values, 1), len(atoms))
        return Codes.from_dense(repeating.to_dense())
