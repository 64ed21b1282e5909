"""Pursuit on a shortlist in plain torch, for any device. Nothing here waits for the device.

Each round correlates the residual with all atoms. The strongest, the *nominees*, form a *pool* with
the support so far. The round's atoms are then chosen afresh among the pool's *members*, by
orthogonal least squares: the next is the member d that lowers the squared error most, which is by

    (r . d)^2 / novelty,    where novelty = |d - its projection on the chosen atoms|^2

A non-negative code takes only positive products. An atom whose value a later one turns negative
leaves the pool after that round. In the last round, the later one is passed over instead.
"""

import math
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cdl_lightning.base.codes import Codes
from cdl_lightning.base.precision import full_float32
from cdl_lightning.kernels.omp_torch import (
    CHUNK_ELEMENTS,
    code_in_chunks,
    inverse_visible_norms,
    rounding_noise,
    row_scales,
)

# An atom needs this share of its squared length outside the chosen span. With less, its value
# would be huge, and made of rounding errors.
MIN_NOVELTY = 1e-4

_NOMINEES_PER_SLOT = 2
_MIN_NOMINEES = 8
# Among fewer features than these the strongest atoms are much alike, so the list is extended.
_AMPLE_FEATURES = 256
# It is extended to at most so many atoms, and to at most one in so many of all atoms.
_MAX_EXTENDED_NOMINEES = 256
_ATOMS_PER_EXTENDED_NOMINEE = 8

# A GPU needs larger chunks of rows than a CPU, to hide its launches.
_GPU_CHUNK_ELEMENTS = 2**29


class Schedule(NamedTuple):
    """The rounds of a pursuit."""

    sizes: tuple[int, ...]
    """The number of atoms after each round."""
    n_nominees: int
    """The number of atoms that each round adds to the pool."""
    signed: bool
    """Whether values may be negative."""

    @classmethod
    def of(cls, sparsity: int, rounds: int, atoms: Tensor, signed: bool) -> "Schedule":
        """Rounds that grow a code evenly to ``sparsity``, or as far as the atoms allow."""
        n_atoms, n_features = atoms.shape
        sparsity = min(sparsity, n_atoms, n_features)
        rounds = min(rounds, sparsity)
        sizes = tuple(math.ceil(sparsity * number / rounds) for number in range(1, rounds + 1))
        return cls(sizes, _count_nominees(sparsity, n_atoms, n_features), signed)

    @property
    def sparsity(self) -> int:
        return self.sizes[-1]

    @property
    def pool_size(self) -> int:
        """An upper bound on the members of any round's pool."""
        return self.n_nominees + self.sparsity


def _count_nominees(sparsity: int, n_atoms: int, n_features: int) -> int:
    usual = max(_NOMINEES_PER_SLOT * sparsity, _MIN_NOMINEES)
    extended = min(
        usual * _AMPLE_FEATURES**2 // n_features**2,
        n_atoms // _ATOMS_PER_EXTENDED_NOMINEE,
        _MAX_EXTENDED_NOMINEES,
    )
    return min(max(usual, extended), n_atoms)


def pursue(
    x: Tensor, atoms: Tensor, mask: Tensor | None, schedule: Schedule
) -> tuple[Tensor, Tensor]:
    """The indices and values of the codes of ``x`` on unit atoms."""
    pool_size = schedule.pool_size
    row_elements = 2 * len(atoms) + pool_size * (x.shape[1] + 2 * pool_size)
    chunk_elements = _GPU_CHUNK_ELEMENTS if x.is_cuda else CHUNK_ELEMENTS
    chunk_rows = max(1, chunk_elements // row_elements)
    return code_in_chunks(partial(_pursue_chunk, schedule=schedule), x, atoms, mask, chunk_rows)


def _pursue_chunk(
    x: Tensor, atoms: Tensor, mask: Tensor | None, schedule: Schedule
) -> tuple[Tensor, Tensor]:
    scale = row_scales(x)
    x = x / scale
    min_score = rounding_noise(atoms) * x.norm(dim=1, keepdim=True)
    weights = None if mask is None else inverse_visible_norms(atoms, mask)

    indices = x.new_zeros(len(x), 0, dtype=torch.long)
    values = x.new_zeros(len(x), 0)
    residual = x
    for size in schedule.sizes:
        scores, nominees = _nominate(residual, atoms, weights, schedule)
        pool = torch.cat([indices, nominees], 1)

        # All pools have one shape, so an atom that is left out becomes a zero vector.
        stays = values != 0 if schedule.signed else values > 0
        is_member = torch.cat([stays, scores > min_score], 1)
        members = F.embedding(pool, atoms).mul_(is_member[:, :, None])
        if mask is not None:
            members.mul_(mask[:, None])

        places, values = _select(x, members, size, min_score, schedule)
        indices = pool.gather(1, places) * (values != 0)
        residual = Codes(indices, values, len(atoms)).residual(x, mask, atoms)
    return indices, values * scale


def _nominate(
    residual: Tensor, atoms: Tensor, weights: Tensor | None, schedule: Schedule
) -> tuple[Tensor, Tensor]:
    """The scores and indices of each row's strongest atoms."""
    scores = residual @ atoms.T  # These only nominate, so TF32 may round them.
    if schedule.signed:
        scores.abs_()
    if weights is not None:
        scores.mul_(weights)
    return scores.topk(schedule.n_nominees)


def _select(
    x: Tensor, members: Tensor, size: int, min_score: Tensor, schedule: Schedule
) -> tuple[Tensor, Tensor]:
    """Orthogonal least squares among ``members``, which is (rows, pool, features).

    Returns the places in the pool of up to ``size`` chosen members, and their values.
    """
    keeps_positive = not schedule.signed and size == schedule.sparsity
    selection = _Selection(x, members, size, min_score)
    for k in range(size):
        gain, place = selection.gains(k, schedule.signed, keeps_positive).max(1, keepdim=True)
        selection.choose(k, place, is_chosen=gain > 0)
    if keeps_positive:
        return selection.places, selection.values.clamp_min(0)
    return selection.places, selection.values


class _Selection:
    """Orthogonal least squares in progress, within the pool of each row.

    Attributes:
        products: (rows, pool): each member's product with the residual.
        novelty: (rows, pool): each member's squared length outside the chosen span.
        basis: (rows, slots, pool): each member's product with each orthonormalised choice.
        shares: (rows, slots, pool): each choice's weight in a member's projection on the chosen
            span. Taking a member at the value t lowers the earlier values by ``t * shares``.
        places: (rows, slots): the choices.
        values: (rows, slots): their least-squares values.
    """

    def __init__(self, x: Tensor, members: Tensor, size: int, min_score: Tensor) -> None:
        with full_float32(x):
            self.gram = members @ members.mT
            self.products = (members @ x[:, :, None])[:, :, 0]
        squared_lengths = self.gram.diagonal(dim1=1, dim2=2)
        self.novelty = squared_lengths.clone()
        self.min_novelty = (MIN_NOVELTY * squared_lengths).clamp_min(torch.finfo(x.dtype).eps)
        self.min_products = min_score * squared_lengths.sqrt()

        n_rows, pool_size = self.products.shape
        self.basis = x.new_zeros(n_rows, size, pool_size)
        self.shares = torch.zeros_like(self.basis)
        self.places = x.new_zeros(n_rows, size, dtype=torch.long)
        self.values = x.new_zeros(n_rows, size)

    def gains(self, k: int, signed: bool, keeps_positive: bool) -> Tensor:
        """How much each member would lower the squared error in slot k, or 0 if it is barred."""
        new_values = self.products / self.novelty
        is_allowed = (self.novelty > self.min_novelty) & (self.products.abs() > self.min_products)
        if not signed:
            is_allowed &= self.products > 0
        if keeps_positive:
            decreases = new_values[:, None] * self.shares[:, :k]
            is_allowed &= (self.values[:, :k, None] > decreases).all(1)
        return torch.where(is_allowed, self.products * new_values, 0)

    def choose(self, k: int, place: Tensor, is_chosen: Tensor) -> None:
        """Put the member at ``place`` in slot k. Where not ``is_chosen``, its value stays zero."""
        inverse_length = torch.where(is_chosen, self.novelty.gather(1, place).rsqrt(), 0)
        place_by_slot = place[:, None].expand(-1, k, 1)
        place_by_member = place[:, :, None].expand(-1, 1, self.gram.shape[2])

        # Orthonormalise the member, and project it out of the residual and the other members.
        earlier_basis = self.basis[:, :k]
        spanned_part = (earlier_basis.gather(2, place_by_slot) * earlier_basis).sum(1)
        overlaps = self.gram.gather(1, place_by_member)[:, 0]
        self.basis[:, k] = (overlaps - spanned_part) * inverse_length
        coordinate = self.products.gather(1, place) * inverse_length
        self.products = self.products - coordinate * self.basis[:, k]
        self.novelty = self.novelty - self.basis[:, k].square()

        # The new member takes over a part of each earlier choice's shares and value.
        chosen_shares = self.shares[:, :k].gather(2, place_by_slot)
        self.shares[:, k] = self.basis[:, k] * inverse_length
        self.shares[:, :k] -= chosen_shares * self.shares[:, k, None]
        value = coordinate * inverse_length
        self.values[:, :k] -= value * chosen_shares[:, :, 0]
        self.values[:, k : k + 1] = value
        self.places[:, k : k + 1] = place
