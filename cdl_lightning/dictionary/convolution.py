"""A signal as a sparse sum of shifted atoms. One atom at one time is an event."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cdl_lightning.base import checks
from cdl_lightning.base.precision import full_float32
from cdl_lightning.base.tensors import unit_rows, untraced, working_dtype
from cdl_lightning.kernels.convolution import compiled_rounds, torch_rounds

# A few events in each atom's length of signal are usual. This limit ends the pursuit under any
# threshold. The rounds have no limit, since a row of ever larger events takes one for each.
_MAX_EVENTS_PER_BLOCK = 300
# The default threshold is this share of a signal's largest correlation with an atom.
_DEFAULT_THRESHOLD_SHARE = 0.25


class ConvDictionaryLayer(nn.Module):
    """Unit atoms, and a pursuit that writes (batch, channels, time) as a sum of their shifts.

    Args:
        n_channels: The number of channels of a signal, and of an atom.
        n_atoms: The number of atoms.
        atom_length: The number of time steps in an atom.
        threshold: The amplitude at which the pursuit stops; by default a quarter of each signal's
            largest.
    """

    def __init__(
        self, n_channels: int, n_atoms: int, atom_length: int, threshold: float | None = None
    ) -> None:
        super().__init__()
        self.n_channels = checks.whole("n_channels", n_channels)
        self.n_atoms = checks.whole("n_atoms", n_atoms)
        self.atom_length = checks.whole("atom_length", atom_length)
        self.threshold = None if threshold is None else checks.positive("threshold", threshold)
        flat_atoms = unit_rows(torch.randn(n_atoms, n_channels * atom_length))
        self.weight = nn.Parameter(flat_atoms.view(n_atoms, n_channels, atom_length))

    @property
    def atoms(self) -> Tensor:
        """``weight`` with unit atoms, in at least float32: (n_atoms, channels, atom_length)."""
        flat_atoms = self.weight.flatten(1).to(working_dtype(self.weight.dtype))
        return unit_rows(flat_atoms).view(self.weight.shape)

    def forward(self, x: Tensor) -> Tensor:
        """Sparse activations (batch, n_atoms, time - atom_length + 1), with gradients."""
        self._check_signals(x)
        x = x.to(working_dtype(self.weight.dtype))
        atoms = self.atoms
        with torch.autocast(x.device.type, enabled=False):
            pursuit = pursue(x.detach(), atoms.detach(), self.threshold)
        _warn_if_cut_short(pursuit, self.atom_length)

        amplitudes = _differentiable_amplitudes(x, atoms, pursuit)
        places = torch.cat([events.places for events in pursuit.rounds])
        flat = x.new_zeros(pursuit.scores.numel()).index_add_(0, places, amplitudes)
        n_shifts = x.shape[2] - self.atom_length + 1
        unpadded = flat.view_as(pursuit.scores)[:, self.atom_length : self.atom_length + n_shifts]
        return unpadded.mT.contiguous().to(self.weight)

    def decode(self, activations: Tensor) -> Tensor:
        """The signals, (batch, channels, time), that the activations stand for."""
        return F.conv_transpose1d(activations, self.atoms.to(activations.dtype))

    def _check_signals(self, x: Tensor) -> None:
        if x.ndim != 3 or x.shape[1] != self.n_channels or x.shape[2] < self.atom_length:
            raise ValueError(
                f"expected (batch, channels, time) with {self.n_channels} channels and at least "
                f"{self.atom_length} steps, got shape {tuple(x.shape)}"
            )
        if not x.isfinite().all():
            raise ValueError("x holds NaN or infinity: fill in the missing samples first")


class Events(NamedTuple):
    """The events of one round of the pursuit, of which no two overlap."""

    places: Tensor
    """Indices into the flattened ``Pursuit.scores``, each of which names a time and an atom."""
    values: Tensor
    """The amplitudes, in units of the threshold."""


class Pursuit(NamedTuple):
    scores: Tensor
    """The last residual's correlations in units of the threshold, (batch, padded time, n_atoms).

    Time is padded with NaN, by one atom's length before the first shift and by at least as much
    after the last.
    """
    rounds: list[Events]
    """There is always a round, which may be empty."""


@untraced
def pursue(x: Tensor, atoms: Tensor, threshold: float | None) -> Pursuit:
    """Matching pursuit over all shifts of the atoms, until no correlation exceeds the threshold.

    Args:
        x: Signals, (batch, channels, time).
        atoms: Unit atoms, (n_atoms, channels, atom_length).
        threshold: With None, a quarter of each signal's largest correlation.
    """
    n_atoms, _, atom_length = atoms.shape
    with full_float32(x):
        correlations = F.conv1d(x, atoms).mT
    if threshold:
        correlations.div_(threshold)
    else:
        correlations.div_(correlations.abs().amax((1, 2), keepdim=True) * _DEFAULT_THRESHOLD_SHARE)

    # The kernels work on blocks of one atom's length, and break ties by the parity of a block. With
    # an even number of blocks for each signal, that does not depend on its place in the batch.
    to_even_blocks = -correlations.shape[1] % (2 * atom_length)
    padding = (0, 0, atom_length, atom_length + to_even_blocks)
    scores = F.pad(correlations, padding, value=torch.nan).contiguous()

    find_rounds = compiled_rounds if x.is_cpu else torch_rounds
    block_size = atom_length * n_atoms
    picks = find_rounds(scores.view(-1), cross_correlations(atoms).flatten(1), block_size)
    rounds = _take_rounds(picks, max_events=_max_events(scores, atom_length))
    if not rounds:
        rounds = [Events(places=x.new_empty(0, dtype=torch.long), values=x.new_empty(0))]
    return Pursuit(scores, rounds)


def _max_events(scores: Tensor, atom_length: int) -> int:
    return _MAX_EVENTS_PER_BLOCK * scores[..., 0].numel() // atom_length


@untraced
def _warn_if_cut_short(pursuit: Pursuit, atom_length: int) -> None:
    n_events = sum(len(events.places) for events in pursuit.rounds)
    if n_events > _max_events(pursuit.scores, atom_length):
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
    """Entry (k, lag, j) is the product of atom k with atom j, ``lag - length + 1`` steps later."""
    with full_float32(atoms):
        return F.conv1d(atoms, atoms, padding=atoms.shape[2] - 1).mT.contiguous()


def _differentiable_amplitudes(x: Tensor, atoms: Tensor, pursuit: Pursuit) -> Tensor:
    """The amplitudes of the pursuit's events, computed again so that autograd can follow them.

    Round by round, an event's amplitude is its atom's product with the residual at its time, and
    the atom is then taken out of the residual.
    """
    n_atoms, _, atom_length = atoms.shape
    # The residual is padded as the scores are, and laid out as (batch * padded time, channels).
    end_padding = pursuit.scores.shape[1] - atom_length - x.shape[2]
    residual = F.pad(x.mT, (0, 0, atom_length, end_padding)).flatten(0, 1)
    steps_of_atom = torch.arange(atom_length, device=x.device)

    amplitudes_by_round = []
    for events in pursuit.rounds:
        starts = events.places // n_atoms
        steps = starts[:, None] + steps_of_atom
        event_atoms = atoms.index_select(0, events.places % n_atoms).mT
        amplitudes = (residual[steps] * event_atoms).sum((1, 2))
        residual.index_put_((steps,), -amplitudes[:, None, None] * event_atoms, accumulate=True)
        amplitudes_by_round.append(amplitudes)
    return torch.cat(amplitudes_by_round)
