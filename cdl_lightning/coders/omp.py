"""The greedy coders: orthogonal matching pursuit, and plain matching pursuit."""

import functools
import importlib
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from cdl_lightning.base import checks
from cdl_lightning.base.codes import Codes, in_chunks
from cdl_lightning.base.tensors import is_traced, require_finite
from cdl_lightning.coders.base import Coder, require_sparsity_fits
from cdl_lightning.coders.gradient import support_gradients, with_gradient
from cdl_lightning.kernels import omp_torch
from cdl_lightning.kernels.omp_torch import (
    Rules,
    inverse_visible_norms,
    rounding_noise,
)


def omp(x: Tensor, atoms: Tensor, mask: Tensor | None, rules: Rules, backend: str) -> Codes:
    if backend == "auto":
        backend = "numba" if x.is_cpu else "torch"
    if backend == "numba" and not x.is_cpu:
        raise ValueError(f"backend='numba' runs on the CPU, but the signals are on {x.device}")
    x, atoms, mask = x.contiguous(), atoms.contiguous(), None if mask is None else mask.contiguous()
    indices, values = module_of(backend).omp(x, atoms, mask, rules)
    codes = Codes(indices, values, len(atoms))
    if not rules.signed:
        _recode_negative(x, atoms, mask, rules, backend, codes)
    return codes


def _recode_negative(
    x: Tensor, atoms: Tensor, mask: Tensor | None, rules: Rules, backend: str, codes: Codes
) -> None:
    """Replaces, in place, each code that has a negative value. Most have none."""
    rows = (codes.values < 0).any(1).nonzero()[:, 0]
    if len(rows):
        solve = module_of(backend).non_negative if backend == "numba" else omp_torch.non_negative
        indices, values = solve(x[rows], atoms, None if mask is None else mask[rows], rules)
        codes.indices[rows] = indices
        codes.values[rows] = values


@functools.cache
def module_of(backend: str) -> Any:
    name = "cpu" if backend == "numba" else backend
    return importlib.import_module(f"cdl_lightning.kernels.omp_{name}")


@torch.library.custom_op("cdl_lightning::omp", mutates_args=())
def traced_omp(
    x: Tensor,
    atoms: Tensor,
    mask: Tensor | None,
    sparsity: int,
    tolerance: float | None,
    signed: bool,
    backend: str,
) -> tuple[Tensor, Tensor]:
    x, atoms = x.detach(), atoms.detach()
    require_finite(x)
    with torch.autocast(x.device.type, enabled=False):
        codes = omp(x, atoms, mask, Rules(sparsity, tolerance, signed), backend)
    return codes.indices, codes.values


@torch.library.custom_op("cdl_lightning::support_gradients", mutates_args=())
def _gradients(
    grad: Tensor, x: Tensor, atoms: Tensor, mask: Tensor | None, indices: Tensor, values: Tensor
) -> tuple[Tensor, Tensor]:
    return support_gradients(grad.contiguous(), x, atoms, mask, indices, values)


def _omp_shapes(x: Tensor, atoms: Tensor, mask: Any, sparsity: int, *_: Any) -> tuple[Tensor, ...]:
    return x.new_empty(x.shape[0], sparsity, dtype=torch.long), x.new_empty(x.shape[0], sparsity)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output)


def _backward(ctx: Any, _: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *_gradients(grad, *ctx.saved_tensors), *[None] * 5


traced_omp.register_fake(_omp_shapes)
traced_omp.register_autograd(_backward, setup_context=_save)
_gradients.register_fake(
    lambda _, x, atoms, *rest: (x.new_empty(x.shape), x.new_empty(atoms.shape))
)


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
        if self.sparsity is not None:
            require_sparsity_fits(self.sparsity, n_features, n_atoms)

    def __call__(self, signals: Tensor, atoms: Tensor, mask: Tensor | None = None) -> Codes:
        n_atoms, n_features = atoms.shape
        sparsity = min(self.sparsity or n_atoms, n_atoms, n_features)
        rules = omp_torch.Rules(sparsity, self.tolerance, not self.non_negative)
        if is_traced() and torch.onnx.is_in_onnx_export():
            if self.non_negative:
                raise ValueError("non-negative OMP takes a varying number of steps: ONNX cannot")
            return Codes(*omp_torch.pursue(signals, atoms, mask, rules), n_atoms)
        if is_traced():
            indices, values = traced_omp(signals, atoms, mask, *rules, self.backend)
            return Codes(indices, values, n_atoms)
        x, dictionary = signals.detach(), atoms.detach()

        def code(rows: Tensor, seen: Tensor | None) -> Codes:
            return omp(rows, dictionary, seen, rules, self.backend)

        # With only a tolerance, rows are given every slot, and the unused ones are cut off.
        codes = code(x, mask) if self.sparsity else in_chunks(code, x, mask, sparsity)
        return with_gradient(codes, signals, atoms, mask)

    def encode_unchecked(self, x: Tensor, weight: Tensor) -> Codes | None:
        if not self.sparsity or self.backend not in ("auto", "numba") or self.non_negative:
            return None
        rules = Rules(min(self.sparsity, *weight.shape), self.tolerance)
        return module_of("numba").from_weight(x, weight, rules)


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
