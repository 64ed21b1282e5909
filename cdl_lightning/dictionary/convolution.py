"""A signal as a sparse sum of shifted atoms. One atom at one position is an event.

A signal's *extent* is (time,) for a recording, and (height, width) for an image.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy import ndarray
from torch import Tensor, nn

from cdl_lightning.base import checks
from cdl_lightning.base.complex_numbers import refuse_complex
from cdl_lightning.base.precision import full_float32
from cdl_lightning.base.tensors import unit_rows, untraced, working_dtype
from cdl_lightning.kernels.convolution import compiled_rounds, torch_rounds

# A few events in each atom's size of signal are usual. This limit ends the pursuit under any
# threshold. The rounds have no limit, since a row of ever larger events takes one for each.
_MAX_EVENTS_PER_BLOCK = 300
# The default threshold is this share of a signal's largest correlation with an atom.
_DEFAULT_THRESHOLD_SHARE = 0.25

# By the number of axes of the extent:
_CORRELATE = {1: F.conv1d, 2: F.conv2d}
_SUPERPOSE = {1: F.conv_transpose1d, 2: F.conv_transpose2d}
_AXIS_NAMES = {1: "time", 2: "height, width"}
_STEP_NAMES = {1: "steps", 2: "pixels"}

Shape = tuple[int, ...]


def atom_shape_of(atom_length: int | Sequence[int], least: int = 1) -> Shape:
    """A user's length or (height, width) as a checked extent."""
    if not isinstance(atom_length, tuple | list):
        return (checks.whole("atom_length", atom_length, least),)
    if len(atom_length) not in _CORRELATE:
        raise ValueError(
            f"atom_length must be a number of steps or (height, width), got {atom_length!r}; "
            "the channels are no part of it"
        )
    return tuple(checks.whole("each side of atom_length", side, least) for side in atom_length)


class ConvDictionaryLayer(nn.Module):
    """Unit atoms, and a pursuit that writes signals as a sum of their shifts.

    Matching pursuit over all shifts lowers ``||x - sum_k z[k] * d[k]||``, where ``*`` convolves the
    activations of atom k with that atom. Signals are (batch, channels, time), or (batch, channels,
    height, width).

    >>> import torch
    >>> import cdl_lightning as cdl
    >>> layer = cdl.ConvDictionaryLayer(n_channels=1, n_atoms=2, atom_length=5)
    >>> activations = layer(torch.ones(3, 1, 20))
    >>> activations.shape, layer.decode(activations).shape
    (torch.Size([3, 2, 16]), torch.Size([3, 1, 20]))

    Args:
        n_channels: The number of channels of a signal, and of an atom.
        n_atoms: The number of atoms.
        atom_length: The number of time steps in an atom, or for images its (height, width).
        threshold: The amplitude at which the pursuit stops; by default a quarter of each signal's
            largest.

    Attributes:
        weight: The parameter behind the atoms, in their shape.
    """

    def __init__(
        self,
        n_channels: int,
        n_atoms: int,
        atom_length: int | tuple[int, int],
        threshold: float | None = None,
    ) -> None:
        super().__init__()
        self.n_channels = checks.whole("n_channels", n_channels)
        self.n_atoms = checks.whole("n_atoms", n_atoms)
        self.atom_shape = atom_shape_of(atom_length)
        self.atom_length = atom_length
        self.threshold = None if threshold is None else checks.positive("threshold", threshold)
        flat_atoms = unit_rows(torch.randn(n_atoms, n_channels * math.prod(self.atom_shape)))
        self.weight = nn.Parameter(flat_atoms.view(n_atoms, n_channels, *self.atom_shape))

    @property
    def atoms(self) -> Tensor:
        """``weight`` with unit atoms, in at least float32: ``(n_atoms, channels, *shape)``."""
        flat_atoms = self.weight.flatten(1).to(working_dtype(self.weight.dtype))
        return unit_rows(flat_atoms).view(self.weight.shape)

    def forward(self, x: Tensor) -> Tensor:
        """Sparse activations of ``(batch, n_atoms, *shifts)``, with gradients.

        Along each axis, there is a shift for every position at which a whole atom fits.

        Args:
            x: Finite signals, (batch, channels, time) or (batch, channels, height, width).
        """
        refuse_complex("ConvDictionaryLayer", x)
        self._check_signals(x)
        x = x.to(working_dtype(self.weight.dtype))
        atoms = self.atoms
        with torch.autocast(x.device.type, enabled=False):
            pursuit = pursue(x.detach(), atoms.detach(), self.threshold)
        _warn_if_cut_short(pursuit, self.atom_shape)

        amplitudes = _differentiable_amplitudes(x, atoms, pursuit)
        places = torch.cat([events.places for events in pursuit.rounds])
        flat = x.new_zeros(pursuit.scores.numel()).index_add_(0, places, amplitudes)
        activations = flat.view_as(pursuit.scores).movedim(-1, 1)
        for axis, margin in enumerate(margins_of(self.atom_shape), start=2):
            activations = activations.narrow(axis, margin, x.shape[axis] - atoms.shape[axis] + 1)
        return activations.contiguous().to(self.weight)

    def decode(self, activations: Tensor) -> Tensor:
        """The signals that ``activations`` stand for, in the shape that ``forward`` takes."""
        return _SUPERPOSE[len(self.atom_shape)](activations, self.atoms.to(activations.dtype))

    def _check_signals(self, x: Tensor) -> None:
        n_axes = len(self.atom_shape)
        has_axes = x.ndim == 2 + n_axes and x.shape[1] == self.n_channels
        if not has_axes or any(x.shape[2 + i] < side for i, side in enumerate(self.atom_shape)):
            raise ValueError(
                f"expected (batch, channels, {_AXIS_NAMES[n_axes]}) with {self.n_channels} "
                f"channels and at least {' x '.join(map(str, self.atom_shape))} "
                f"{_STEP_NAMES[n_axes]}, got shape {tuple(x.shape)}"
            )
        if not x.isfinite().all():
            raise ValueError("x holds NaN or infinity: fill in the missing samples first")


class Events(NamedTuple):
    """The events of one round of the pursuit, of which no two overlap."""

    places: Tensor
    """Indices into the flattened ``Pursuit.scores``, each of which names a shift and an atom."""
    values: Tensor
    """The amplitudes, in units of the threshold."""


class Pursuit(NamedTuple):
    scores: Tensor
    """The last residual's correlations in units of the threshold, (batch, *shifts, n_atoms).

    The shifts are padded with NaN, by ``margins_of`` the atoms before the first and by at least as
    much after the last.
    """
    rounds: list[Events]
    """There is always a round, which may be empty."""
    table: Tensor
    """The atoms' ``cross_correlations``, as the kernels take them."""


@untraced
def pursue(x: Tensor, atoms: Tensor, threshold: float | None) -> Pursuit:
    """Matching pursuit over all shifts of the atoms, until no correlation exceeds the threshold.

    Args:
        x: Signals, (batch, channels, *extent).
        atoms: Unit atoms, (n_atoms, channels, *atom_shape).
        threshold: With None, a quarter of each signal's largest correlation.
    """
    atom_shape = atoms.shape[2:]
    correlations = _correlate(x, atoms)
    if threshold:
        correlations.div_(threshold)
    else:
        largest = correlations.abs().amax(tuple(range(1, x.ndim)), keepdim=True)
        correlations.div_(largest * _DEFAULT_THRESHOLD_SHARE)
    scores = _padded_to_blocks(correlations, atom_shape)

    find_rounds = compiled_rounds if x.is_cpu else torch_rounds
    n_atoms = len(atoms)
    n_column_lags = 2 * atom_shape[-1] - 1
    table = cross_correlations(atoms).view(n_atoms, -1, n_column_lags * n_atoms)
    picks = find_rounds(as_matrix(scores), table)
    rounds = _take_rounds(picks, max_events=_max_events(scores, atom_shape))
    if not rounds:
        rounds = [Events(places=x.new_empty(0, dtype=torch.long), values=x.new_empty(0))]
    return Pursuit(scores, rounds, table)


def margins_of(atom_shape: Shape) -> Shape:
    """The padding before the first shift on each axis. Atoms of height 1 need no rows of it."""
    return (*(height if height > 1 else 0 for height in atom_shape[:-1]), atom_shape[-1])


def as_matrix(scores: Tensor) -> Tensor:
    """A view of a pursuit's scores, as the kernels take them."""
    return scores.flatten(-2).flatten(0, -2)


def window_offsets(window_shape: Shape, extent: Shape) -> ndarray:
    """In a flattened signal of this extent, how far each step of a window is from its first."""
    offsets = np.zeros((), int)
    for side, size in zip(window_shape, extent, strict=True):
        offsets = offsets[..., None] * size + np.arange(side)
    return offsets


def _correlate(x: Tensor, atoms: Tensor, padding: Shape | int = 0) -> Tensor:
    """The atoms' products with the signals, (batch, *shifts, n_atoms)."""
    with full_float32(x):
        return _CORRELATE[x.ndim - 2](x, atoms, padding=padding).movedim(1, -1)


def _padded_to_blocks(correlations: Tensor, atom_shape: Shape) -> Tensor:
    """The correlations with NaN around them, up to an even number of blocks along each axis.

    The kernels work on blocks of one atom's size, and break ties by the parity of a block. With an
    even number of them for each signal, that does not depend on its place in the batch.
    """
    padding = [0, 0]
    margins = margins_of(atom_shape)
    for axis in reversed(range(len(atom_shape))):
        to_even_blocks = -correlations.shape[1 + axis] % (2 * atom_shape[axis])
        padding += [margins[axis], margins[axis] + to_even_blocks]
    return F.pad(correlations, padding, value=torch.nan).contiguous()


def _max_events(scores: Tensor, atom_shape: Shape) -> int:
    return _MAX_EVENTS_PER_BLOCK * scores[..., 0].numel() // math.prod(atom_shape)


@untraced
def _warn_if_cut_short(pursuit: Pursuit, atom_shape: Shape) -> None:
    n_events = sum(len(events.places) for events in pursuit.rounds)
    if n_events > _max_events(pursuit.scores, atom_shape):
        checks.warn(["The pursuit stopped before it reached its threshold, which is too low."])


def _take_rounds(picks: Iterable[tuple[Tensor, Tensor]], max_events: int) -> list[Events]:
    """All rounds, or those that it takes to pass ``max_events``."""
    rounds = []
    n_events = 0
    for places, values in picks:
        rounds.append(Events(places, values))
        n_events += len(places)
        if n_events > max_events:
            break
    return rounds


def cross_correlations(atoms: Tensor) -> Tensor:
    """Entry (k, *lags, j) is the product of atom k with atom j, ``lag - side + 1`` steps later."""
    return _correlate(atoms, atoms, tuple(side - 1 for side in atoms.shape[2:])).contiguous()


def _differentiable_amplitudes(x: Tensor, atoms: Tensor, pursuit: Pursuit) -> Tensor:
    """The amplitudes of the pursuit's events, computed again so that autograd can follow them.

    Round by round, an event's amplitude is its atom's product with the residual at its place, and
    the atom is then taken out of the residual.
    """
    n_atoms = len(atoms)
    atom_shape = atoms.shape[2:]
    padded_extent = pursuit.scores.shape[1:-1]
    # The residual is padded as the scores are, and laid out as (all positions, channels).
    padding = [0, 0]
    for axis, margin in reversed(list(enumerate(margins_of(atom_shape)))):
        padding += [margin, padded_extent[axis] - margin - x.shape[2 + axis]]
    residual = F.pad(x.movedim(1, -1), padding).flatten(0, -2)
    offsets = window_offsets(atom_shape, padded_extent).ravel()
    steps_of_atom = torch.as_tensor(offsets, device=x.device)
    flat_atoms = atoms.flatten(2)

    amplitudes_by_round = []
    for events in pursuit.rounds:
        starts = events.places // n_atoms
        steps = starts[:, None] + steps_of_atom
        event_atoms = flat_atoms.index_select(0, events.places % n_atoms).mT
        amplitudes = (residual[steps] * event_atoms).sum((1, 2))
        residual.index_put_((steps,), -amplitudes[:, None, None] * event_atoms, accumulate=True)
        amplitudes_by_round.append(amplitudes)
    return torch.cat(amplitudes_by_round)
