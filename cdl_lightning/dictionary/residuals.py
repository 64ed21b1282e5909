"""A residual for each group of atoms, and the decisions made from them.

The groups are the classes of a classifier, or the members of a detector's ensemble.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from cdl_lightning.coders import Coder, code_with
from cdl_lightning.dictionary.assignment import atoms_by_group

RIDGE = 0.1


def residual(x: Tensor, mask: Tensor | None, atoms: Tensor, coder: Coder) -> Tensor:
    left = x - code_with(coder, x, atoms, mask).decode(atoms)
    return left if mask is None else left * mask


def group_residuals(
    x: Tensor, mask: Tensor | None, atoms: Tensor, groups: Tensor, coder: Coder
) -> Iterator[Tensor]:
    """What is left of the rows when each group codes them on its own."""
    return (residual(x, mask, atoms[own], coder) for own in atoms_by_group(groups))


def separate_errors(
    x: Tensor, mask: Tensor | None, atoms: Tensor, groups: Tensor, coder: Coder
) -> Tensor:
    """Squared residuals, (rows, groups), with a sparse code for each group."""
    return torch.stack(
        [r.square().sum(1) for r in group_residuals(x, mask, atoms, groups, coder)], 1
    )


def ridge_projector(atoms: Tensor) -> Tensor:
    """The matrix P for which ``x @ P`` minimises ``||x - z D||^2 + RIDGE ||z||^2``."""
    tall = len(atoms) > atoms.shape[1]
    gram = atoms.T @ atoms if tall else atoms @ atoms.T
    gram.diagonal().add_(RIDGE)
    return torch.linalg.solve(gram, atoms.T) if tall else torch.linalg.solve(gram, atoms).T


def joint_errors(x: Tensor, atoms: Tensor, groups: Tensor, projector: Tensor) -> Tensor:
    """Squared residuals of each group's part of one ridge code, in which all atoms compete."""
    z = x @ projector
    parts = (z[:, own] @ atoms[own] for own in atoms_by_group(groups))
    return torch.stack([(x - part).square().sum(1) for part in parts], 1)


def error_logits(errors: Tensor) -> Tensor:
    """Logits before calibration: minus the log of each class's error over the row's mean."""
    mean = errors.mean(1, keepdim=True)
    return -torch.log(errors / mean.clamp_min(torch.finfo(errors.dtype).tiny) + 1e-3)


def blend(separate: Tensor, joint: Tensor, joint_share: float) -> Tensor:
    return (1 - joint_share) * error_logits(separate) + joint_share * error_logits(joint)
