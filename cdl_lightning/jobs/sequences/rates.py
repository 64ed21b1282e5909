"""Bringing sequences that have times to one sampling rate: the usual one in training."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from cdl_lightning.data.schema import Schema

# Two time steps count as equal within this factor.
_TOLERANCE = 1.1
# Training has a usual time step if this share of its sequences have it.
_USUAL_SHARE = 0.8
# A time step that is further from the usual one is probably in another unit. A far longer one
# has also lost the patterns that the model knows.
_MAX_TIMES_LONGER = 4.5
_MAX_TIMES_SHORTER = 20
# Two lengths are alike within this factor.
_LIKE_LENGTHS = 2
# Places in a sequence are rounded to so many decimals, so that one on a sample takes only that.
_PLACE_DECIMALS = 3


class TimedSequence(NamedTuple):
    title: str
    """What messages call it."""
    values: ndarray
    """(time, channels)."""
    time_step: float | None = None
    """The usual interval between its steps, if it has times."""
    is_even: bool = True
    """Whether its steps are evenly spaced in time, as far as is known."""


class AtOneRate(NamedTuple):
    arrays: list[ndarray]
    time_step: float | None
    """None if the sequences have no usual rate, and are as they came."""
    notes: list[str]


def at_one_rate(sequences: Sequence[TimedSequence], schema: Schema | None) -> AtOneRate:
    """Resample to the time step of a model's ``schema``, or in training to the usual one."""
    arrays = [sequence.values for sequence in sequences]
    steps = np.array([sequence.time_step or np.nan for sequence in sequences])
    known_steps = steps[~np.isnan(steps)]
    if not len(known_steps):
        return AtOneRate(arrays, None, [])
    usual_step = _usual_step(known_steps) if schema is None else schema.time_step
    if usual_step is None:
        note = (
            f"The sequences' time steps range from {known_steps.min():.3g} to "
            f"{known_steps.max():.3g}. None is usual, so no sequence is resampled."
        )
        return AtOneRate(arrays, None, [note] if schema is None else [])

    if schema is not None and _only_count_steps(sequences, known_steps, usual_step, schema):
        note = (
            f"The time step is {known_steps[0]:.3g}, and was {usual_step:.3g} in training. As the "
            "lengths agree, the step of 1 is taken for a counter's, and nothing is resampled."
        )
        return AtOneRate(arrays, usual_step, [note])

    others = np.flatnonzero(_differ(steps, usual_step)).tolist()
    for number in others:
        if _are_too_far(steps[number], usual_step):
            raise ValueError(
                f"{sequences[number].title} has a time step of {steps[number]:.3g}, and the "
                f"model's is {usual_step:.3g}, which is too far to resample. Give the times in "
                "the unit of training, or train a model at this rate"
            )
        arrays[number] = _resampled(arrays[number], stride=usual_step / steps[number])
    if not others:
        return AtOneRate(arrays, usual_step, [])
    note = (
        f"{len(others):,} sequence(s) with another time step, such as {steps[others[0]]:.3g}, "
        f"are resampled to the usual one in training, {usual_step:.3g}."
    )
    return AtOneRate(arrays, usual_step, [note])


def _usual_step(steps: ndarray) -> float | None:
    median = float(np.quantile(steps, 0.5, method="lower"))
    is_usual = np.mean(~_differ(steps, median)) >= _USUAL_SHARE
    return median if is_usual and not _are_too_far(steps, median).any() else None


def _only_count_steps(
    sequences: Sequence[TimedSequence], steps: ndarray, usual_step: float, schema: Schema
) -> bool:
    """Whether the times of training, or else these, are 0, 1, 2, ... and so state no rate.

    They are if the steps differ far more than the lengths of the longest sequences do.
    """
    has_step_of_one = usual_step == 1 or (steps == 1).all()
    are_far = _differ(steps, usual_step, tolerance=_MAX_TIMES_LONGER).all()
    length_ratio = max(len(sequence.values) for sequence in sequences) / schema.shape[0]
    return bool(has_step_of_one and are_far and 1 / _LIKE_LENGTHS < length_ratio < _LIKE_LENGTHS)


def _differ(steps: ndarray, usual_step: float, tolerance: float = _TOLERANCE) -> ndarray:
    """False for a step that is NaN."""
    return (steps > usual_step * tolerance) | (steps < usual_step / tolerance)


def _are_too_far(steps: ndarray, usual_step: float) -> ndarray:
    return (steps > usual_step * _MAX_TIMES_LONGER) | (steps < usual_step / _MAX_TIMES_SHORTER)


def _resampled(values: ndarray, stride: float) -> ndarray:
    """The values every ``stride`` steps, by linear interpolation. A gap stays a gap."""
    n_steps = max(round(len(values) / stride), 1)
    places = (np.arange(n_steps) * stride).round(_PLACE_DECIMALS)
    steps = np.arange(len(values))
    return np.column_stack([np.interp(places, steps, channel) for channel in values.T])
