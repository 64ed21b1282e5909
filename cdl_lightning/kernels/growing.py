"""Judges a stream of numbers by a dictionary of prototypes, which grows as it goes.

A *stream* is one statistic of one channel. A number is usual if it lies within a radius of the
stream's interval from training, or of a prototype that has been learned since. Any other number is
flagged, and becomes a prototype. A *mild* prototype is usual at once, so its kind is flagged only
the first time. A *failure* is usual only once it has lasted, or has been accepted.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from cdl_lightning.kernels.jit import kernel, loop

# All fields are floats, so that a saved state can hold the records as a plain array.
RULE = np.dtype(
    [
        ("low", "f8"),  # The interval that training showed to be usual. NaN turns the stream off.
        ("high", "f8"),
        ("unit", "f8"),  # The usual range, which scales the radius and the failures' distances.
        ("base_radius", "f8"),  # The radius is this, plus the next share of the unit.
        ("radius_share", "f8"),
        ("failure_distance", "f8"),  # In units. A number this far from all that is usual fails.
        ("failure_excess", "f8"),  # So does one this far beyond all that was trained or accepted.
        ("lasting_steps", "f8"),  # A failure that lasts so long becomes usual.
        ("is_size", "f8"),  # If 1, whatever is smaller than a usual number is usual too.
    ]
)
STREAM = np.dtype(
    [
        ("lowest_accepted", "f8"),
        ("highest_accepted", "f8"),
        ("failing_since", "f8"),  # The first and the last step of the latest failure.
        ("last_failed", "f8"),
    ]
)
PROTOTYPE = np.dtype(
    [
        ("position", "f8"),
        ("stretch", "f8"),  # By how much it widens the usual range; negative if downward.
        ("last_step", "f8"),  # The step at which it was last the nearest.
        ("lifetime", "f8"),  # It is forgotten after so many steps without a use.
        ("is_usual", "f8"),
    ]
)

# A prototype's lifetime grows by this much with each event that uses it, and by 1 with each step.
LIFETIME_PER_EVENT = 3000
# Two uses, or two steps of failure, belong to one event if they are at most so many steps apart.
EVENT_GAP = 32
# One prototype widens the usual range by at most so many times that range.
_MAX_STRETCH = 2
_NONE = -1
# The two values of a prototype's "is_usual".
_USUAL = 1.0
_FAILURE = 0.0


class Verdicts(NamedTuple):
    """What ``judge`` writes for each step."""

    novelty: ndarray
    """The distance from all that is usual, in radii, if that is over 1. It starts at zero."""
    distances: ndarray
    """The same in units, and negative below the trained interval. It also starts at zero."""
    stretches: ndarray
    """How much wider than in training the channel's range of values is."""


class _Match(NamedTuple):
    number: int
    distance: float


@kernel
def judge(
    values: ndarray,
    first_step: int,
    rules: ndarray,
    streams: ndarray,
    prototypes: ndarray,
    sets_range: bool,
    out: Verdicts,
) -> None:
    """Judge one statistic of every channel, and learn from it.

    Args:
        values: (channels, steps), with NaN where the statistic was not measured.
        first_step: The number of the first of those steps.
        rules: A ``RULE`` for each channel.
        streams: A ``STREAM`` for each channel. They are updated.
        prototypes: (channels, slots) of ``PROTOTYPE``. They are updated.
        sets_range: Whether to write ``out.stretches``, which is otherwise read.
        out: Three arrays of the shape of ``values``.
    """
    for channel in range(len(values)):
        rule = rules[channel]
        stream = streams[channel]
        slots = prototypes[channel]
        for t in range(values.shape[1]):
            step = first_step + t
            if sets_range:
                out.stretches[channel, t] = _stretch(slots, step, 1) + _stretch(slots, step, -1)
            x = values[channel, t]
            if not (x < rule["low"] or x > rule["high"]):
                continue
            unit = rule["unit"] + out.stretches[channel, t]
            distance = _judge_step(x, step, unit, rule, stream, slots)
            out.novelty[channel, t] = distance / _radius(x, unit, rule)
            out.distances[channel, t] = math.copysign(distance / unit, x - rule["high"])

            is_lasting = step - stream["failing_since"] >= rule["lasting_steps"]
            if stream["last_failed"] == step and is_lasting:
                _accept(stream, slots, stream["failing_since"], step)


@kernel
def accept(streams: ndarray, prototypes: ndarray, first_step: float, step: int) -> None:
    """Make usual the failures that these streams have had from ``first_step`` up to ``step``."""
    for number in range(len(streams)):
        _accept(streams[number], prototypes[number], first_step, step)


@loop
def _judge_step(
    x: float, step: int, unit: float, rule: np.void, stream: np.void, slots: ndarray
) -> float:
    """Learn from a number outside the trained interval. Returns its distance, or 0 if usual."""
    excess = max(rule["low"] - x, x - rule["high"])
    radius = _radius(x, unit, rule)
    usual = _nearest(x, step, rule, slots, _USUAL)
    distance = min(usual.distance, excess)
    if distance <= radius:
        if usual.distance < excess:
            _use(slots[usual.number], step)
        return 0.0

    beyond_accepted = max(stream["lowest_accepted"] - x, x - stream["highest_accepted"])
    is_abrupt = distance > rule["base_radius"] + rule["failure_distance"] * unit
    is_far = beyond_accepted > rule["base_radius"] + rule["failure_excess"] * rule["unit"]
    if is_abrupt or is_far:
        _note_failure(x, step, radius, rule, stream, slots)
    else:
        side = 1 if x > rule["high"] else -1
        stretch = min(excess, _stretch(slots, step, side) + _MAX_STRETCH * unit)
        _add(slots, x, side * stretch, step, _USUAL)
    return distance


@loop
def _radius(x: float, unit: float, rule: np.void) -> float:
    """Far out, numbers count as alike if they differ by the same share of their excess."""
    excess = max(rule["low"] - x, x - rule["high"])
    return rule["base_radius"] + rule["radius_share"] * max(unit, excess)


@loop
def _note_failure(
    x: float, step: int, radius: float, rule: np.void, stream: np.void, slots: ndarray
) -> None:
    """Keep a prototype of the failure, which is not usual, in case it is accepted later."""
    if step - stream["last_failed"] > EVENT_GAP:
        stream["failing_since"] = step
    stream["last_failed"] = step
    failure = _nearest(x, step, rule, slots, _FAILURE)
    # Half the radius leaves room for the noise of later rows.
    if failure.distance <= radius / 2:
        _use(slots[failure.number], step)
    else:
        _add(slots, x, 0.0, step, _FAILURE)


@loop
def _accept(stream: np.void, slots: ndarray, first_step: float, step: int) -> None:
    for j in range(len(slots)):
        prototype = slots[j]
        if prototype["is_usual"] == _FAILURE and prototype["last_step"] >= first_step:
            prototype["is_usual"] = _USUAL
            prototype["lifetime"] = math.inf
            prototype["last_step"] = step
            stream["lowest_accepted"] = min(stream["lowest_accepted"], prototype["position"])
            stream["highest_accepted"] = max(stream["highest_accepted"], prototype["position"])
    stream["last_failed"] = -math.inf


@loop
def _nearest(x: float, step: int, rule: np.void, slots: ndarray, is_usual: float) -> _Match:
    """The nearest prototype that is not forgotten, among the usual ones or among the failures."""
    number = _NONE
    least_distance = math.inf
    for j in range(len(slots)):
        if slots[j]["is_usual"] != is_usual or _is_forgotten(slots[j], step):
            continue
        difference = x - slots[j]["position"]
        distance = max(difference, 0.0) if rule["is_size"] else abs(difference)
        if distance < least_distance:
            number = j
            least_distance = distance
    return _Match(number, least_distance)


@loop
def _stretch(slots: ndarray, step: int, side: int) -> float:
    """By how much the prototypes widen the usual range upward (1) or downward (-1)."""
    widest = 0.0
    for j in range(len(slots)):
        if not _is_forgotten(slots[j], step):
            widest = max(widest, side * slots[j]["stretch"])
    return widest


@loop
def _is_forgotten(prototype: np.void, step: int) -> bool:
    return step - prototype["last_step"] > prototype["lifetime"]


@loop
def _use(prototype: np.void, step: int) -> None:
    is_new_event = step - prototype["last_step"] > EVENT_GAP
    prototype["lifetime"] += LIFETIME_PER_EVENT if is_new_event else 1
    prototype["last_step"] = step


@loop
def _add(slots: ndarray, position: float, stretch: float, step: int, is_usual: float) -> None:
    """Write a new prototype over the one that would be forgotten first, or else is the stalest."""
    oldest = 0
    for j in range(len(slots)):
        expiry = slots[j]["last_step"] + slots[j]["lifetime"]
        least_expiry = slots[oldest]["last_step"] + slots[oldest]["lifetime"]
        is_older = slots[j]["last_step"] < slots[oldest]["last_step"]
        if expiry < least_expiry or (expiry == least_expiry and is_older):
            oldest = j
    prototype = slots[oldest]
    prototype["position"] = position
    prototype["stretch"] = stretch
    prototype["last_step"] = step
    prototype["lifetime"] = LIFETIME_PER_EVENT
    prototype["is_usual"] = is_usual
