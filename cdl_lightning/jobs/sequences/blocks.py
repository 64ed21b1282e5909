"""Sequences as a block of flat rows, with NaN after each one's end, and the order of their axes."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import cast

import numpy as np
from numpy import ndarray

from cdl_lightning.base.tensors import LARGEST_VALUE, as_tensor
from cdl_lightning.data.ragged import RaggedRows
from cdl_lightning.data.schema import Block, Schema
from cdl_lightning.jobs.sequences.sounds import Hearing
from cdl_lightning.reading import Layout

# The limits of one sequence.
_MAX_CHANNELS = 256
_MAX_VALUES = 2**22

# Time and channels seem swapped if there are more channels than this for each time step.
_MAX_CHANNELS_PER_STEP = 4
# They also do if the differences across channels are less than this share of those along time,
# in the first so many sequences.
_SWAPPED_ROUGHNESS_RATIO = 0.8
_COMPARED_SEQUENCES = 200


class PaddedSequences(RaggedRows):
    """A source of flat rows, which pads sequences with NaN to one length only as they are read.

    Args:
        sequences: Each is (time, channels).
        hearing: If they are the log-mel frames of sounds, how those were made.
    """

    def __init__(self, sequences: Sequence[ndarray], hearing: Hearing | None = None) -> None:
        super().__init__(sequences)
        self.hearing = hearing


def block_of(sequences: Sequence[ndarray], name: str, hearing: Hearing | None = None) -> Block:
    """A block of (time, channels) arrays, which must agree in their channels and fit the limits."""
    n_channels = _count_channels(sequences, name)
    n_steps = max(len(sequence) for sequence in sequences)
    if n_channels > _MAX_CHANNELS or n_steps * n_channels > _MAX_VALUES:
        raise ValueError(
            f"a sequence of {name} is over the limit of {_MAX_VALUES:,} values or {_MAX_CHANNELS} "
            "channels: cut it up, or average it"
        )
    _refuse_infinity(sequences, name)
    return Block(PaddedSequences(sequences, hearing), Schema((n_steps, n_channels)))


def _refuse_infinity(sequences: Sequence[ndarray], name: str) -> None:
    for number, sequence in enumerate(sequences):
        is_too_large = np.abs(sequence, dtype=float) > LARGEST_VALUE
        if is_too_large.any():
            step, channel = np.argwhere(is_too_large)[0]
            raise ValueError(
                f"{name}: sequence {number}, step {step}, channel {channel} is "
                f"{sequence[step, channel]:g}: values must be finite and within "
                f"{LARGEST_VALUE:g}; leave it empty (NaN) if it is unknown"
            )


def block_of_arrays(x: object, layout: Layout, name: str) -> Block:
    """Sequences whose channels have no names. A model's arrays have the axes of its training.

    Args:
        x: An array with the samples along its first axis, or a list of arrays.
        layout: It may state the axes, and may have a model's schema.
        name: What messages call ``x``.
    """
    channels_first = layout.channels_first
    if channels_first is None and layout.schema is not None:
        channels_first = layout.schema.channels_first
    sequences = _as_matrices(x, name, bool(channels_first))

    n_channels = _count_channels(sequences, name)
    n_steps = max(len(sequence) for sequence in sequences)
    problem = f"{name} has {n_steps} time steps of {n_channels} channels: the axes seem swapped"
    if channels_first is None and seem_swapped(sequences):
        raise ValueError(
            f"{problem}. State them with channels_first (--data.channels_first): true for "
            "(samples, channels, time), or false for (samples, time, channels)"
        )
    model_channels = layout.schema.shape[1] if layout.schema else None
    if n_steps == model_channels and n_channels != model_channels:
        axes = "channels, time" if channels_first else "time, channels"
        raise ValueError(f"{problem}. Give (samples, {axes}), and one sample as [x]")

    block = block_of(sequences, name)
    return replace(block, schema=replace(block.schema, channels_first=bool(channels_first)))


def is_ragged(x: object) -> bool:
    """An array or a pandas Series of objects may hold sequences of any lengths, as a list does."""
    return isinstance(x, list | tuple) or getattr(x, "dtype", None) == np.dtype(object)


def _as_matrices(x: object, name: str, channels_first: bool) -> list[ndarray]:
    """Each sample of ``x`` as an array of (time, channels)."""
    samples = cast(Iterable[object], x) if is_ragged(x) else as_tensor(x)
    arrays = [as_tensor(sample).detach().cpu().numpy() for sample in samples]
    if not arrays or any(array.ndim not in (1, 2) or array.size == 0 for array in arrays):
        raise ValueError(
            f"{name} must be (samples, time, channels), or a list of (time,) or (time, channels)"
        )
    if channels_first:
        arrays = [array.T for array in arrays]
    return [array.reshape(len(array), -1) for array in arrays]


def _count_channels(sequences: Sequence[ndarray], name: str) -> int:
    counts = {sequence.shape[1] for sequence in sequences}
    if len(counts) > 1:
        raise ValueError(
            f"the sequences of {name} have {min(counts)} to {max(counts)} channels, and must have "
            "equally many: are the axes swapped? channels_first states them"
        )
    return counts.pop()


def seem_swapped(sequences: Sequence[ndarray]) -> bool:
    """Whether training sequences seem to be (channels, time).

    They must be equally long, with more channels than steps. Then they seem so if there are far
    more, or if the values change more smoothly across the channels than along time.
    """
    n_steps, n_channels = sequences[0].shape
    lengths = {len(sequence) for sequence in sequences}
    if n_channels <= n_steps or len(lengths) > 1:
        return False
    has_far_more_channels = n_channels > _MAX_CHANNELS_PER_STEP * n_steps
    return has_far_more_channels or are_smoother_across_channels(sequences)


def are_smoother_across_channels(sequences: Sequence[ndarray]) -> bool:
    """Whether equally long sequences change clearly less across their channels than along time."""
    if min(sequences[0].shape) < 2:  # One step or one channel has no differences to compare.
        return False
    x = np.nan_to_num(np.stack(sequences[:_COMPARED_SEQUENCES]).astype(float))
    centred = x - x.mean(0)
    roughness_in_time = np.abs(np.diff(centred, axis=1)).mean()
    roughness_across_channels = np.abs(np.diff(centred, axis=2)).mean()
    return bool(roughness_across_channels < _SWAPPED_ROUGHNESS_RATIO * roughness_in_time)
