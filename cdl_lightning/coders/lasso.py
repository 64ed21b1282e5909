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
    """

    max_iter: int | None = None

    def __post_init__(self) -> None:
        if self.max_iter is not None:
            self.max_iter = checks.whole("max_iter", self.max_iter)

    def __call__(self, signals: Tensor, atoms: Tensor, mask: Tensor | None = None) -> Codes:
        codes = _follow_path(signals, atoms, mask, 0.0, False, self.max_iter)
        left = codes.residual(signals.detach(), mask, atoms.detach())
        if missed := int((left.norm(dim=1) > 1e-3 * signals.detach().norm(dim=1)).sum()):
            note = f"basis pursuit did not converge to an exact code for {missed} of {len(signals)}"
            advice = "if the atoms do not span them, use Lasso"
            warnings.warn(f"{note} rows: {advice}", ConvergenceWarning, stacklevel=2)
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
    from cdl_lightning.kernels.homotopy import lasso

    x, dictionary = signals.detach().cpu().contiguous(), atoms.detach().cpu().contiguous()
    seen, limit = None if mask is None else mask.cpu(), max_iter or 20 * min(atoms.shape) + 100
    # float32 serves most paths. Those that end at alpha = 0, or fail their check, need float64.
    for dtype in dict.fromkeys([x.dtype if alpha else torch.float64, torch.float64]):
        codes, failed = lasso(x.to(dtype), dictionary.to(dtype), seen, alpha, non_negative, limit)
        if not failed:
            break
    if failed:
        note = f"the l1 solver did not converge for {failed} of {len(x)} rows within max_iter"
        warnings.warn(f"{note}={limit}; raise it, or alpha", ConvergenceWarning, stacklevel=4)
    return Codes(codes.indices.to(signals.device), codes.values.to(signals), len(atoms))
