"""The greedy coders: orthogonal matching pursuit, and plain matching pursuit."""

import functools
import importlib
from dataclasses import dataclass
from types import ModuleType
from typing import Literal, TypeGuard

import torch
from torch import Tensor

from cdl_lightning.base import checks
from cdl_lightning.base.codes import Codes, in_chunks
from cdl_lightning.base.complex_numbers import (
    magnitudes_,
    refuse_complex,
    squared_magnitudes,
    take_rows,
)
from cdl_lightning.base.tensors import is_traced, mask_rows, require_finite
from cdl_lightning.coders.base import Coder, require_sparsity_fits
from cdl_lightning.coders.gradient import AutogradContext, support_gradients, with_gradient
from cdl_lightning.kernels import omp_torch
from cdl_lightning.kernels.omp_torch import Rules, inverse_visible_norms, rounding_noise

_KERNEL_MODULES = {
    "numba": "cdl_lightning.kernels.omp_cpu",
    "torch": "cdl_lightning.kernels.omp_torch",
    "triton": "cdl_lightning.kernels.omp_triton",
}


@dataclass
class OMP(Coder):
    """Minimises ``||x - z D||`` greedily, refitting every coefficient after each new atom.

    Choose it when a row should use a known, small number of atoms. A row stops at ``sparsity``
    or at ``tolerance``, whichever comes first, or when no atom can lower its residual.

    >>> import cdl_lightning as cdl
    >>> atoms = [[1.0, 0.0], [0.0, 1.0], [0.6, 0.8]]
    >>> cdl.sparse_encode([[3.0, 4.0]], atoms, cdl.OMP(sparsity=1)).round(3)
    array([[0., 0., 5.]])

    Args:
        sparsity: The most atoms that a row may use.
        tolerance: A row stops once its residual's norm (not its square) over the observed entries
            is this low. It may stand in place of ``sparsity``, or beside it.
        backend: "numba", the compiled kernel for a CPU; "torch"; or "triton", for a GPU. "auto" is
            "numba" on a CPU, and "torch" on any other device and for complex numbers.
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
        if self.non_negative:
            refuse_complex("non-negative OMP", signals, atoms)
        rules = self._rules(atoms)
        if is_traced():
            return self._code_traced(signals, atoms, mask, rules)

        x = signals.detach()
        dictionary = atoms.detach()

        def code(rows: Tensor, rows_mask: Tensor | None) -> Codes:
            return _run_omp(rows, dictionary, rows_mask, rules, self.backend)

        if self.sparsity is None:
            # Each row gets every slot that it could need, so the unused ones are cut off in chunks.
            codes = in_chunks(code, x, mask, row_size=rules.sparsity)
        else:
            codes = code(x, mask)
        return with_gradient(codes, signals, atoms, mask)

    def encode_unchecked(self, x: Tensor, weight: Tensor) -> Codes | None:
        if self.sparsity is None or self.non_negative or self.backend not in ("auto", "numba"):
            return None
        return _kernel_module("numba").from_weight(x, weight, self._rules(weight))

    def _rules(self, atoms: Tensor) -> Rules:
        """The settings as the kernels take them, with a sparsity that these atoms can reach."""
        n_atoms, n_features = atoms.shape
        sparsity = min(self.sparsity or n_atoms, n_atoms, n_features)
        return Rules(sparsity, self.tolerance, signed=not self.non_negative)

    def _code_traced(
        self, signals: Tensor, atoms: Tensor, mask: Tensor | None, rules: Rules
    ) -> Codes:
        """The codes in a form that can be recorded: plain torch for ONNX, or else one operator."""
        # Within an operator, torch may ignore that a tensor is a conjugate view of another.
        refuse_complex("compiled or exported OMP", signals, atoms)
        n_atoms = atoms.shape[0]
        if torch.onnx.is_in_onnx_export():
            if self.non_negative:
                raise ValueError("non-negative OMP takes a varying number of steps: ONNX cannot")
            indices, values = omp_torch.pursue(signals, atoms, mask, rules)
        else:
            indices, values = _omp_operator(
                signals, atoms, mask, rules.sparsity, rules.tolerance, rules.signed, self.backend
            )
        return Codes(indices, values, n_atoms)


def is_plain_omp(coder: Coder) -> TypeGuard[OMP]:
    """Whether it is OMP itself, with signed values and only a sparsity to stop it, on any back end.

    A shortcut that computes OMP's result in its own way may stand in for just such a coder.
    """
    return type(coder) is OMP and coder.tolerance is None and not coder.non_negative


@dataclass
class MatchingPursuit(Coder):
    """Takes the best-matching atom out of the residual, ``n_iter`` times; atoms may repeat.

    Earlier coefficients are not refitted, so for the same atoms the error is above OMP's.
    Choose it for its simple, well-conditioned gradients.

    Each step takes the atom d with the largest ``|r . d|``, adds ``r . d`` to its coefficient, and
    subtracts ``(r . d) d`` from the residual r.

    >>> import numpy as np
    >>> import cdl_lightning as cdl
    >>> cdl.sparse_encode([[1.0, 2.0, 3.0]], np.eye(3), cdl.MatchingPursuit(n_iter=2))
    array([[0., 2., 3.]])

    Args:
        n_iter: The number of steps, and so the most atoms that a row may use.
    """

    n_iter: int = 10

    def __post_init__(self) -> None:
        self.n_iter = checks.whole("n_iter", self.n_iter)

    def __call__(self, signals: Tensor, atoms: Tensor, mask: Tensor | None = None) -> Codes:
        def code(rows: Tensor, rows_mask: Tensor | None) -> Codes:
            return self._pursue(rows, atoms, rows_mask)

        return in_chunks(code, signals, mask, row_size=len(atoms))

    def _pursue(self, x: Tensor, atoms: Tensor, mask: Tensor | None) -> Codes:
        """The codes of one chunk. Autograd follows the values, but not the choice of atoms."""
        inverse_norms = None if mask is None else inverse_visible_norms(atoms.detach(), mask)
        noise_floor = rounding_noise(atoms) * x.detach().abs().amax(1)
        residual = x
        indices = []
        values = []
        for _ in range(self.n_iter):
            with torch.no_grad():
                scores = magnitudes_(residual @ atoms.mH)
                if inverse_norms is not None:
                    scores.mul_(inverse_norms)
                best_score, best_index = scores.max(1)

            atom = take_rows(atoms, best_index)
            if mask is not None:
                atom = atom * mask
            squared_norm = squared_magnitudes(atom).sum(1)
            # The infinite divisor gives a value of 0 to a row that has only rounding noise left.
            squared_norm = torch.where(best_score > noise_floor, squared_norm, torch.inf)
            value = (residual * atom.conj()).sum(1) / squared_norm
            residual = residual - value[:, None] * atom
            indices.append(best_index)
            values.append(value)

        # Going through dense codes gives an atom that was chosen twice a single slot.
        with_repeats = Codes(torch.stack(indices, 1), torch.stack(values, 1), len(atoms))
        return Codes.from_dense(with_repeats.to_dense())


def _run_omp(x: Tensor, atoms: Tensor, mask: Tensor | None, rules: Rules, backend: str) -> Codes:
    """OMP's codes from the kernel of ``backend``, with no gradient."""
    if backend == "auto":
        backend = "numba" if x.is_cpu and not x.is_complex() else "torch"
    if backend != "torch":
        refuse_complex(f"OMP's backend {backend!r}", x, atoms)
    if backend == "numba" and not x.is_cpu:
        raise ValueError(f"backend='numba' runs on the CPU, but the signals are on {x.device}")

    x = x.contiguous()
    atoms = atoms.contiguous()
    if mask is not None:
        mask = mask.contiguous()
    indices, values = _kernel_module(backend).omp(x, atoms, mask, rules)
    codes = Codes(indices, values, len(atoms))
    if not rules.signed:
        _recode_negative_rows(codes, x, atoms, mask, rules, backend)
    return codes


def _recode_negative_rows(
    codes: Codes, x: Tensor, atoms: Tensor, mask: Tensor | None, rules: Rules, backend: str
) -> None:
    """Replace, in place, each code that has a negative value by that of non-negative OMP.

    The usual kernels pick only atoms that match positively, but their refit can turn an earlier
    value negative. That happens in few rows, so only those go to the solver with constraints.
    """
    rows = (codes.values < 0).any(1).nonzero()[:, 0]
    if not len(rows):
        return
    kernels = _kernel_module("numba" if backend == "numba" else "torch")  # Triton has no solver.
    indices, values = kernels.non_negative(x[rows], atoms, mask_rows(mask, rows), rules)
    codes.indices[rows] = indices
    codes.values[rows] = values


@functools.cache
def _kernel_module(backend: str) -> ModuleType:
    """The back end's module, imported on first use, since numba and Triton are slow to import."""
    return importlib.import_module(_KERNEL_MODULES[backend])


# OMP and its backward pass as torch operators. ``torch.compile`` and ``torch.export`` record each
# as one opaque call, and need to know only the shapes of its results.


@torch.library.custom_op("cdl_lightning::omp", mutates_args=())
def _omp_operator(
    x: Tensor,
    atoms: Tensor,
    mask: Tensor | None,
    sparsity: int,
    tolerance: float | None,
    signed: bool,
    backend: str,
) -> tuple[Tensor, Tensor]:
    """The codes' indices and values. It checks the rows, as a traced layer cannot read them."""
    x = x.detach()
    require_finite(x)
    with torch.autocast(x.device.type, enabled=False):
        codes = _run_omp(x, atoms.detach(), mask, Rules(sparsity, tolerance, signed), backend)
    return codes.indices, codes.values


@_omp_operator.register_fake
def _omp_shapes(
    x: Tensor, atoms: Tensor, mask: Tensor | None, sparsity: int, *_: object
) -> tuple[Tensor, Tensor]:
    """Empty tensors like the indices and values that ``_omp_operator`` returns."""
    indices = x.new_empty(x.shape[0], sparsity, dtype=torch.long)
    values = x.new_empty(x.shape[0], sparsity)
    return indices, values


@torch.library.custom_op("cdl_lightning::support_gradients", mutates_args=())
def _gradients_operator(
    grad: Tensor, x: Tensor, atoms: Tensor, mask: Tensor | None, indices: Tensor, values: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradients in ``x`` and ``atoms``, given the gradient ``grad`` in the codes' values."""
    return support_gradients(grad.contiguous(), x, atoms, mask, indices, values)


@_gradients_operator.register_fake
def _gradient_shapes(grad: Tensor, x: Tensor, atoms: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    """Empty tensors like the gradients that ``_gradients_operator`` returns."""
    return x.new_empty(x.shape), x.new_empty(atoms.shape)


def _save_for_backward(
    ctx: AutogradContext, inputs: tuple[object, ...], output: tuple[Tensor, Tensor]
) -> None:
    """Keep the tensors of a call of ``_omp_operator`` that ``_omp_backward`` needs."""
    x, atoms, mask = inputs[:3]
    indices, values = output
    ctx.save_for_backward(x, atoms, mask, indices, values)


def _omp_backward(
    ctx: AutogradContext, grad_indices: Tensor | None, grad_values: Tensor
) -> tuple[Tensor | None, ...]:
    """A gradient for each argument of ``_omp_operator``. The mask and the settings have none."""
    grad_x, grad_atoms = _gradients_operator(grad_values, *ctx.saved_tensors)
    return grad_x, grad_atoms, None, None, None, None, None


_omp_operator.register_autograd(_omp_backward, setup_context=_save_for_backward)
