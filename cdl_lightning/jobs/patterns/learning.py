"""The search for atoms: add spare ones, improve all, and prune them again, on a growing sample."""

import math

import numpy as np
import torch
from numpy import ndarray
from scipy import ndimage

from cdl_lightning.dictionary.convolution import Shape, cross_correlations, window_offsets
from cdl_lightning.jobs.patterns.decomposition import TINY, Decomposition
from cdl_lightning.jobs.patterns.update import (
    ConvDictionary,
    ThresholdRule,
    improve,
    settle_baseline,
    unit_atoms,
)

_USUAL_RULE = ThresholdRule(floor=0.15, coloured_ceiling=0.0)
# An atom that has absorbed part of another leaves no residual while weak events cancel the excess.
# One pass at a high threshold drops those events.
_STRICT_RULE = ThresholdRule(floor=0.5, coloured_ceiling=0.0)
# Above the coloured noise, a spare atom cannot live on the parts of a beat that vary.
_CAUTIOUS_RULE = ThresholdRule(floor=0.15, coloured_ceiling=0.4)
_PASSES_WITH_SPARES = (_STRICT_RULE, _CAUTIOUS_RULE, _CAUTIOUS_RULE, _CAUTIOUS_RULE)
_PASSES_AFTER_PRUNING = (_USUAL_RULE, _USUAL_RULE)
_FINAL_PASSES = (_CAUTIOUS_RULE,) * 4

# A cycle draws spare atoms from badly explained windows, and prunes as many again.
_MAX_CYCLES = 12
# A cycle changes nothing if every old atom has more than this correlation with some new one.
_UNCHANGED_CORRELATION = 0.98
# The search ends after this many such cycles in a row.
_UNCHANGED_CYCLES = 2

# The sample is drawn in runs of consecutive pieces. A run has about so many times the steps of an
# atom, or else one piece. The first sample has so many times those of all atoms.
_ATOM_SIZES_PER_RUN = 32
_FIRST_ATOM_SIZES = 64
# The sample grows after every so many cycles, and whenever it has too few events.
_CYCLES_PER_GROWTH = 3
_MIN_EVENTS_PER_ATOM = 20
# It then at least doubles, and grows enough to expect this many events.
_WANTED_EVENTS_PER_ATOM = 40
# The final passes run on a sample that is this many times as large.
_FINAL_GROWTH = 8

# Pruning tries out its best few choices if no more than so many spare atoms remain, and if the
# second best loses less than so many times what the best does.
_TRIED_CHOICES = 3
_MAX_SPARES_FOR_TRIALS = 2
_CLOSE_LOSS_RATIO = 4


def learn(
    pieces: ndarray, n_atoms: int, atom_shape: Shape, seed: int
) -> tuple[ConvDictionary, Decomposition]:
    """Learn atoms, of which the one that explains most comes first, and a threshold for events.

    Args:
        pieces: (channels, pieces, *extent of a piece), with NaN where a sample is missing. The
            channels must be in comparable units.
        n_atoms: The number of atoms.
        atom_shape: An atom's (length,) or (height, width).
        seed: Fixes the sample and the atoms' starts.

    Returns:
        Those, and the decomposition of the sample from which they were last updated.
    """
    rng = np.random.default_rng(seed)
    sample = _GrowingSample(pieces, atom_shape, n_atoms, rng)
    first_atoms = _unexplained_windows(sample.parts, n_atoms, rng)
    dictionary = ConvDictionary(first_atoms, _first_threshold(sample.parts))

    n_unchanged = 0
    for cycle in range(1, _MAX_CYCLES + 1):
        old_atoms = dictionary.atoms
        dictionary = _try_spare_atoms(sample.parts, dictionary, rng)
        n_unchanged = n_unchanged + 1 if _are_unchanged(old_atoms, dictionary.atoms) else 0
        if n_unchanged == _UNCHANGED_CYCLES:
            break

        n_events = len(sample.parts.events)
        has_few_events = n_events < _MIN_EVENTS_PER_ATOM * n_atoms
        should_grow = n_unchanged > 0 or has_few_events or cycle % _CYCLES_PER_GROWTH == 0
        if should_grow and not sample.is_whole:
            sample.grow(max(2, _WANTED_EVENTS_PER_ATOM * n_atoms // (n_events + 1)), dictionary)
            sample.parts.code(dictionary.atoms, dictionary.threshold)

    sample.grow(_FINAL_GROWTH, dictionary)
    dictionary = improve(sample.parts, dictionary, _FINAL_PASSES)
    atoms = _signed_and_sorted(dictionary.atoms, sample.parts)
    return ConvDictionary(atoms, dictionary.threshold), sample.parts


class _GrowingSample:
    """Random runs of consecutive pieces. The runs are ranked once, so growing only adds pieces.

    Attributes:
        parts: The decomposition of the runs up to the last rank. Growing replaces it by a new one.
    """

    def __init__(
        self, pieces: ndarray, atom_shape: Shape, n_atoms: int, rng: np.random.Generator
    ) -> None:
        n_pieces = pieces.shape[1]
        atom_sizes_per_piece = math.prod(pieces.shape[2:]) // math.prod(atom_shape)
        pieces_per_run = max(_ATOM_SIZES_PER_RUN // atom_sizes_per_piece, 1)
        rank_of_run = rng.permutation(n_pieces // pieces_per_run + 1)
        self._rank_of_piece = rank_of_run.repeat(pieces_per_run)[:n_pieces]
        self._pieces = pieces
        self._atom_shape = atom_shape
        atom_sizes_per_run = pieces_per_run * atom_sizes_per_piece
        self._take_up_to(math.ceil(_FIRST_ATOM_SIZES * n_atoms / atom_sizes_per_run))

    @property
    def is_whole(self) -> bool:
        return self._last_rank >= self._rank_of_piece.max()

    def grow(self, factor: int, dictionary: ConvDictionary) -> None:
        if self.is_whole:
            return
        typical_amplitude = self.parts.events.typical_amplitude()
        self._take_up_to(factor * self._last_rank)
        settle_baseline(self.parts, dictionary.atoms, dictionary.threshold, typical_amplitude)

    def _take_up_to(self, last_rank: int) -> None:
        self._last_rank = last_rank
        is_taken = self._rank_of_piece <= last_rank
        self.parts = Decomposition(self._pieces[:, is_taken], self._atom_shape)


def _first_threshold(parts: Decomposition) -> float:
    """Three standard deviations of the signal, or half a typical window's norm if that is less."""
    n_deviations = min(3, parts.atom_length**0.5 / 2)
    return n_deviations * parts.signal.std() + 1e-3


def _try_spare_atoms(
    parts: Decomposition, dictionary: ConvDictionary, rng: np.random.Generator
) -> ConvDictionary:
    """One cycle: let spare atoms compete with the present ones, and keep as many as before."""
    n_atoms = len(dictionary.atoms)
    spares = _unexplained_windows(parts, n_atoms // 2 + 2, rng)
    enlarged = ConvDictionary(np.concatenate([dictionary.atoms, spares]), dictionary.threshold)
    enlarged = improve(parts, enlarged, _PASSES_WITH_SPARES)
    return improve(parts, _pruned(parts, enlarged, n_atoms), _PASSES_AFTER_PRUNING)


def _unexplained_windows(parts: Decomposition, count: int, rng: np.random.Generator) -> ndarray:
    """New unit atoms: windows of the signal, drawn mostly from where the residual is large."""
    shape = parts.atom_shape
    squared_residual = np.square(parts.residual).sum(0).reshape(parts.extent)
    # With this origin, a window is numbered by its first step.
    means = ndimage.uniform_filter(squared_residual, shape, origin=[-(side // 2) for side in shape])
    whole_windows = tuple(map(slice, np.subtract(parts.extent, shape) + 1))
    window_errors = parts.atom_length * means[whole_windows]
    weights = np.maximum(window_errors - np.median(window_errors), TINY) ** 2
    drawn = rng.choice(weights.size, count, p=weights.ravel() / weights.sum())
    starts = np.ravel_multi_index(np.unravel_index(drawn, weights.shape), parts.extent)

    steps = np.add.outer(starts, window_offsets(shape, parts.extent))
    windows = parts.signal[:, steps].swapaxes(0, 1)
    noise = 1e-6 * rng.standard_normal(windows.shape)  # This gives a window of zeros a direction.
    return unit_atoms(windows + noise)


def _pruned(parts: Decomposition, dictionary: ConvDictionary, n_atoms: int) -> ConvDictionary:
    """Drop atoms one by one, until ``n_atoms`` remain: weak ones, and those that resemble others.

    The loss from dropping an atom is estimated as its energy times the sine of its angle to the
    most similar atom. That atom then inherits the share of the energy that it can explain.
    """
    atoms, threshold = dictionary
    energies = parts.events.energies()
    while len(atoms) > n_atoms:
        similarities = _peak_correlations(atoms)
        losses = energies * np.sqrt(abs(1 - similarities.max(1) ** 2))
        choices = np.argsort(losses)[:_TRIED_CHOICES]
        is_close_call = losses[choices[1]] < _CLOSE_LOSS_RATIO * losses[choices[0]]
        if is_close_call and len(atoms) - n_atoms <= _MAX_SPARES_FOR_TRIALS:
            objectives = [parts.code(np.delete(atoms, choice, 0), threshold) for choice in choices]
            dropped = choices[np.argmin(objectives)]
        else:
            dropped = choices[0]

        heir = similarities[dropped].argmax()
        energies[heir] += energies[dropped] * similarities[dropped, heir] ** 2
        atoms = np.delete(atoms, dropped, 0)
        energies = np.delete(energies, dropped)
    return ConvDictionary(atoms, threshold)


def _are_unchanged(old_atoms: ndarray, new_atoms: ndarray) -> bool:
    """Whether every old atom is still among the new ones, at any shift and with either sign."""
    n_old = len(old_atoms)
    old_with_new = _peak_correlations(np.concatenate([old_atoms, new_atoms]))[:n_old, n_old:]
    return old_with_new.max(1).min() > _UNCHANGED_CORRELATION


def _peak_correlations(atoms: ndarray) -> ndarray:
    """For each pair of atoms, the largest absolute correlation at any shift. The diagonal is 0."""
    correlations = cross_correlations(torch.tensor(atoms).float()).flatten(1, -2)
    return correlations.abs().amax(1).fill_diagonal_(0).numpy()


def _signed_and_sorted(atoms: ndarray, parts: Decomposition) -> ndarray:
    """The atoms by falling energy, each with the sign that makes its total amplitude positive."""
    events = parts.events
    total_amplitudes = np.bincount(events.atom_indices, events.amplitudes, len(atoms))
    signs = np.where(total_amplitudes < 0, -1, 1)
    signed_atoms = atoms * np.expand_dims(signs, tuple(range(1, atoms.ndim)))
    return signed_atoms[np.argsort(-events.energies())]
