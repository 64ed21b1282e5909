"""The two l1 coders. Both follow the lasso's exact path, in a compiled kernel on the CPU."""

import warnings
from dataclasses import dataclass

import torch
from torch import Tensor

from cdl_lightning.base import checks
from cdl_lightning.base.codes import Codes
from cdl_lightning.base.tensors import untraced
from cdl_lightning.coders.base import Coder
from cdl_lightning.coders.gradient import with_gradient

# By default a support may change this many times for each atom that it can hold, and some more.
_CHANGES_PER_SLOT = 20
_EXTRA_CHANGES = 100
# Basis pursuit takes a code for exact if the residual's norm is at most this share of the row's.
_EXACT_CODE_ERROR = 1e-3


class ConvergenceWarning(UserWarning):
    """A solver stopped before it reached the optimum."""


@dataclass
class Lasso(Coder):
    """Minimises ``||x - z D||^2 / 2 + alpha ||z||_1``, exactly, by homotopy (LARS).

    Choose it when codes should change smoothly with the input, or be non-negative.

    Args:
        alpha: In the units of x. It equals the ``alpha`` of scikit-learn's ``sparse_encode``
            and ``DictionaryLearning``, and that of its ``linear_model.Lasso`` times the number of
            features.
        non_negative: Keep every coefficient at or above zero.
        max_iter: The most changes of a row's support; by default enough for any usual path.
    """

    alpha: float = 0.1
    non_negative: bool = False
    max_iter: int | None = None

    def __post_init__(self) -> None:
        self.alpha = checks.positive("alpha", self.alpha)
        if self.max_iter is not None:
            self.max_iter = checks.whole("max_iter", self.max_iter)

    def __call__(self, signals: Tensor, atoms: Tensor, mask: Tensor | None = None) -> Codes:
        codes = _follow_path(signals, atoms, mask, self.alpha, self.non_negative, self.max_iter)
        return with_gradient(codes, signals, atoms, mask)


@dataclass
class BasisPursuit(Coder):
    """Minimises ``||z||_1`` subject to ``z D = x`` on the visible entries: the lasso as alpha -> 0.

    Choose it to recover the code of a signal that has no noise.

    Args:
        max_iter: The most changes of a row's support; by default enough for any usual path.
    """

    max_iter: int | None = None

    def __post_init__(self) -> None:
        if self.max_iter is not None:
            self.max_iter = checks.whole("max_iter", self.max_iter)

    def __call__(self, signals: Tensor, atoms: Tensor, mask: Tensor | None = None) -> Codes:
        codes = _follow_path(
            signals, atoms, mask, alpha=0.0, non_negative=False, max_iter=self.max_iter
        )

        x = signals.detach()
        residual = codes.residual(x, mask, atoms.detach())
        n_inexact = int((residual.norm(dim=1) > _EXACT_CODE_ERROR * x.norm(dim=1)).sum())
        if n_inexact:
            warnings.warn(
                f"basis pursuit did not converge to an exact code for {n_inexact} of {len(x)} "
                "rows: if the atoms do not span them, use Lasso",
                ConvergenceWarning,
                stacklevel=2,
            )
        return with_gradient(codes, signals, atoms, mask)


@untraced
def _follow_path(
    signals: Tensor,
    atoms: Tensor,
    mask: Tensor | None,
    alpha: float,
    non_negative: bool,
    max_iter: int | None,
) -> Codes:
    """The lasso's codes at ``alpha``, with no gradient, and a warning if some did not converge.

    They are found on the CPU, and returned on the signals' device.
    """
    from cdl_lightning.kernels.homotopy import lasso

    x = signals.detach().cpu().contiguous()
    dictionary = atoms.detach().cpu().contiguous()
    cpu_mask = None if mask is None else mask.cpu()
    if max_iter is None:
        max_iter = _CHANGES_PER_SLOT * min(atoms.shape) + _EXTRA_CHANGES

    def solve(dtype: torch.dtype) -> tuple[Codes, int]:
        return lasso(x.to(dtype), dictionary.to(dtype), cpu_mask, alpha, non_negative, max_iter)

    # float32 serves most paths. Those that end at alpha = 0, or fail their check, need float64.
    first_dtype = x.dtype if alpha > 0 else torch.float64
    codes, n_failed = solve(first_dtype)
    if n_failed and first_dtype != torch.float64:
        codes, n_failed = solve(torch.float64)
    if n_failed:
        warnings.warn(
            f"the l1 solver did not converge for {n_failed} of {len(x)} rows within "
            f"max_iter={max_iter}; raise it, or alpha",
            ConvergenceWarning,
            stacklevel=4,
        )
    return Codes(codes.indices.to(signals.device), codes.values.to(signals), len(atoms))
