"""Pursuit on a shortlist in plain torch, for any device. Nothing here waits for it.

Each round correlates the residual with all atoms, and pools the strongest with the support so far.
The round's atoms are then chosen afresh within that pool, by orthogonal least squares: the next is
the one that lowers the error most, which is ``(r . d) ** 2 / |d outside the chosen span| ** 2``.

A non-negative code takes only positive matches. An atom whose value a later one turns negative
leaves the pool after that round; in the last round, the later one is passed over instead.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cdl_lightning.base.codes import Codes
from cdl_lightning.base.precision import full_float32
from cdl_lightning.kernels.omp_torch import inverse_visible_norms, rounding_noise

# An atom needs this share of its squared length outside the chosen span. With less, its value
# would be huge, and made of rounding errors.
LEAST_NOVELTY = 1e-4
# A round nominates twice the sparsity. Among fewer features than these, the strongest atoms are
# much alike, so it nominates more, up to an eighth of the atoms and a fixed limit.
_FEWEST_NOMINEES = 8
_AMPLE_FEATURES = 256
_MOST_EXTENDED = 256
# Numbers held at once for a chunk of rows. A GPU needs large chunks to hide its launches.
_CHUNK_ELEMENTS = 2**26
_GPU_CHUNK_ELEMENTS = 2**29


class Schedule(NamedTuple):
    sizes: tuple[int, ...]
    """The number of atoms after each round."""
    n_nominees: int
    """The number of atoms that each round adds to the pool."""
    signed: bool

    @classmethod
    def of(cls, sparsity: int, rounds: int, atoms: Tensor, signed: bool) -> "Schedule":
        n_atoms, n_features = atoms.shape
        sparsity = min(sparsity, n_atoms, n_features)
        rounds = min(rounds, sparsity)
        sizes = tuple(-(-sparsity * done // rounds) for done in range(1, rounds + 1))
        usual = max(2 * sparsity, _FEWEST_NOMINEES)
        extended = min(usual * _AMPLE_FEATURES**2 // n_features**2, n_atoms // 8, _MOST_EXTENDED)
        return cls(sizes, min(max(usual, extended), n_atoms), signed)


def pursue(
    x: Tensor, atoms: Tensor, mask: Tensor | None, schedule: Schedule
) -> tuple[Tensor, Tensor]:
    """Indices and values of the codes on unit atoms."""
    pool_size = schedule.n_nominees + schedule.sizes[-1]
    budget = _GPU_CHUNK_ELEMENTS if x.is_cuda else _CHUNK_ELEMENTS
    step = max(1, budget // (2 * len(atoms) + pool_size * (x.shape[1] + 2 * pool_size)))
    parts = []
    for start in range(0, max(len(x), 1), step):
        rows = slice(start, start + step)
        parts.append(_pursue_chunk(x[rows], atoms, None if mask is None else mask[rows], schedule))
    return torch.cat([part.indices for part in parts]), torch.cat([part.values for part in parts])


def _pursue_chunk(x: Tensor, atoms: Tensor, mask: Tensor | None, schedule: Schedule) -> Codes:
    # Rows are scaled to a largest entry of 1, so that their squares stay in range.
    scale = x.abs().amax(1, keepdim=True)
    scale = torch.where(scale > 0, scale, 1)
    x = x / scale
    floor = rounding_noise(atoms) * x.norm(dim=1, keepdim=True)
    weights = None if mask is None else inverse_visible_norms(atoms, mask)
    indices = x.new_zeros(len(x), 0, dtype=torch.long)
    values = x.new_zeros(len(x), 0)
    residual = x
    for size in schedule.sizes:
        scores = residual @ atoms.T  # These only nominate, so TF32 may round them.
        if schedule.signed:
            scores.abs_()
        if weights is not None:
            scores.mul_(weights)
        strengths, nominees = scores.topk(schedule.n_nominees)
        pool = torch.cat([indices, nominees], 1)
        is_member = torch.cat(
            [values != 0 if schedule.signed else values > 0, strengths > floor], 1
        )
        members = F.embedding(pool, atoms).mul_(is_member[:, :, None])
        if mask is not None:
            members.mul_(mask[:, None])
        places, values = _select(x, members, size, floor, schedule)
        indices = pool.gather(1, places) * (values != 0)
        residual = Codes(indices, values, len(atoms)).residual(x, mask, atoms)
    return Codes(indices, values * scale, len(atoms))


def _select(
    x: Tensor, members: Tensor, size: int, floor: Tensor, schedule: Schedule
) -> tuple[Tensor, Tensor]:
    """Orthogonal least squares within each row's pool: the places of the chosen, and their values.

    ``basis[k]`` holds each member's product with the k-th orthonormalised choice, and
    ``shares[k]`` the k-th choice's weight in the member's projection on the chosen span. Taking a
    member at the value t lowers the earlier values by ``t * shares``.
    """
    with full_float32(x):
        gram = members @ members.mT
        products = (members @ x[:, :, None])[:, :, 0]
    keeps_positive = not schedule.signed and size == schedule.sizes[-1]
    n_rows, pool_size = products.shape
    squares = gram.diagonal(dim1=1, dim2=2)
    least_novelty = (LEAST_NOVELTY * squares).clamp_min(torch.finfo(x.dtype).eps)
    least_product = floor * squares.sqrt()
    novelty = squares.clone()
    basis = x.new_zeros(n_rows, size, pool_size)
    shares = torch.zeros_like(basis)
    places = x.new_zeros(n_rows, size, dtype=torch.long)
    values = x.new_zeros(n_rows, size)
    for k in range(size):
        new_values = products / novelty
        is_open = (novelty > least_novelty) & (products.abs() > least_product)
        if not schedule.signed:
            is_open &= products > 0
        if keeps_positive:
            is_open &= (values[:, :k, None] > new_values[:, None] * shares[:, :k]).all(1)
        gain, place = torch.where(is_open, products * new_values, 0).max(1, keepdim=True)
        inverse_length = torch.where(gain > 0, novelty.gather(1, place).rsqrt(), 0)
        column = place[:, None].expand(-1, k, 1)
        spanned = (basis[:, :k].gather(2, column) * basis[:, :k]).sum(1)
        overlaps = gram.gather(1, place[:, :, None].expand(-1, 1, pool_size))[:, 0]
        basis[:, k] = (overlaps - spanned) * inverse_length
        coordinate = products.gather(1, place) * inverse_length
        products = products - coordinate * basis[:, k]
        novelty = novelty - basis[:, k].square()
        chosen_shares = shares[:, :k].gather(2, column)
        shares[:, k] = basis[:, k] * inverse_length
        shares[:, :k] -= chosen_shares * shares[:, k, None]
        value = coordinate * inverse_length
        values[:, :k] -= value * chosen_shares[:, :, 0]
        values[:, k : k + 1] = value
        places[:, k : k + 1] = place
    return places, values.clamp_min(0) if keeps_positive else values
