"""Orthonormal atoms on which rows are sparse. On those, near rows get near codes."""

import torch
from torch import Tensor

from cdl_lightning.data.statistics import principal_axes, shortened

_ROTATIONS = 15


def orthogonal_start(atoms: Tensor, x: Tensor, sparsity: int) -> Tensor:
    """The rows' principal axes, rotated so that a few of them hold most of each row.

    A rotation keeps each row's ``sparsity`` largest coefficients, and then takes the orthogonal
    matrix that brings all rows nearest to those (the Procrustes problem).

    Args:
        atoms: The atoms to replace. If the rows have fewer axes, the last stay, and are made
            orthogonal to the others as far as there is room.
        x: The rows, with zero for a missing entry.
        sparsity: That of the codes.
    """
    x = shortened(x)
    axes = principal_axes(x, len(atoms)).axes
    coordinates = x @ axes.T
    rotation = torch.eye(len(axes)).to(x)
    for _ in range(_ROTATIONS):
        coefficients = coordinates @ rotation.T
        largest = coefficients.abs().topk(min(sparsity, len(axes)), sorted=False).indices
        codes = torch.zeros_like(coefficients).scatter_(1, largest, coefficients.gather(1, largest))
        left, _, right = torch.linalg.svd(codes.T @ coordinates)
        rotation = left @ right
    start = torch.cat([rotation @ axes, atoms[len(axes) :]])
    n_features = atoms.shape[1]
    start[:n_features] = torch.linalg.qr(start[:n_features].T).Q.T  # This only turns the old atoms.
    return start
