"""Whitening and ridge regression, from a covariance or a Gram matrix."""

import torch
from torch import Tensor


def whitening_matrix(covariance: Tensor, shrinkage: float = 0.0, floor: float = 1e-12) -> Tensor:
    """``(C + shrinkage * mean eigenvalue * I) ** -0.5``, for each matrix C in the last two axes.

    Shrinkage keeps directions of little variance from being blown up into noise. No variance
    counts as less than ``floor``.
    """
    variances, axes = torch.linalg.eigh(covariance)
    shrunk = variances + shrinkage * variances.mean(-1, keepdim=True)
    return axes * shrunk.clamp_min(floor).rsqrt().unsqueeze(-2) @ axes.mT


def solve_ridge(gram: Tensor, targets: Tensor, ridge: float | Tensor) -> Tensor:
    """``(gram + ridge * I)^-1 @ targets``, for a positive semi-definite ``gram``."""
    regularised = gram + ridge * torch.eye(len(gram), dtype=gram.dtype, device=gram.device)
    return torch.cholesky_solve(targets, torch.linalg.cholesky(regularised))
