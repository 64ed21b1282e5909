"""Arrays, lists, .ts files and sounds as sequences: flat rows, with NaN after each one's end."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
from numpy import ndarray

from cdl_lightning import reading
from cdl_lightning.base.tensors import as_tensor
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.schema import Block, Schema
from cdl_lightning.data.split import grouped_as_sequences
from cdl_lightning.jobs.sequences.sounds import is_folder_of_sounds, read_sounds
from cdl_lightning.model.body import UserInput
from cdl_lightning.reading import Layout
from cdl_lightning.reading.text import TextFile

# The limits of one sequence.
_MAX_CHANNELS = 256
_MAX_VALUES = 2**22

# Time and channels seem swapped if there are more channels than this for each time step.
_MAX_CHANNELS_PER_STEP = 4
# They also do if the differences across channels are less than this share of those along time,
# in the first so many sequences.
_SWAPPED_ROUGHNESS_RATIO = 0.8
_COMPARED_SEQUENCES = 200


class PaddedSequences:
    """A source of flat rows, which pads sequences with NaN to one length only as they are read.

    Args:
        sequences: Each is (time, channels).
        top_frequency: If they are the log-mel frames of sounds, where the top band ends, in hertz.
    """

    def __init__(self, sequences: Sequence[ndarray], top_frequency: float = 0.0) -> None:
        self.sequences = sequences
        self.top_frequency = top_frequency
        self.shape = (len(sequences), max(sequence.size for sequence in sequences))

    def __len__(self) -> int:
        return len(self.sequences)

    def __getitem__(self, index: ndarray) -> ndarray:
        rows = np.full((len(index), self.shape[1]), np.nan)
        for row, number in zip(rows, index, strict=True):
            sequence = self.sequences[number]
            row[: sequence.size] = sequence.ravel()
        return rows


def read_dataset(source: UserInput, y: UserInput, layout: Layout, seed: int) -> Dataset | None:
    """The catalog's reader: training data as sequences, or None if they are something else.

    Folders of sounds and .ts files always hold sequences. Other input does if the layout says so.

    Args:
        source: A path, or sequences in memory.
        y: Labels that replace the source's own, or None.
        layout: The user's options for reading.
        seed: Unused, since nothing here is random.
    """
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        if not (layout.sequences or _is_ts_file(path) or is_folder_of_sounds(path)):
            return None
        block = from_file(path, layout)
        name = str(source)
    elif layout.sequences:
        block = from_memory(source)
        name = "x"
    else:
        return None

    if y is not None:
        block = replace(block, labels=y)
    return as_dataset(block, name)


def as_dataset(
    block: Block, name: str, groups: UserInput = None, unlabelled: object = "auto"
) -> Dataset:
    """``Dataset.checked``, for sequences. The ``groups`` are by default the block's own."""
    if groups is None:
        groups = block.groups
    return as_sequences(Dataset.checked(block, name, unlabelled, groups))


def as_sequences(dataset: Dataset) -> Dataset:
    """The same rows as sequences of (time, channels). Flat rows have one channel."""
    schema = dataset.schema
    if schema.categories or len(schema.shape) > 2:
        raise ValueError(f"{dataset.name} has categories or images, so its rows are no sequences")
    n_steps = schema.shape[0]
    n_channels = schema.n_features // n_steps
    schema = replace(schema, shape=(n_steps, n_channels), image_shape=None)
    return replace(
        dataset, rows=grouped_as_sequences(dataset.rows), schema=schema, kind="sequences"
    )


def from_memory(x: UserInput, model_channels: int | None = None, name: str = "x") -> Block:
    """Check sequences, and make a block of them.

    Args:
        x: (samples, time, channels), (samples, time), or a list of (time,) or (time, channels).
        model_channels: If the sequences are for a trained model, its number of channels.
        name: What messages call ``x``.
    """
    sequences = _as_matrices(x, name)
    block = _block_of(sequences, name)
    n_steps, n_channels = block.schema.shape

    if model_channels is None:
        seem_swapped = _seem_swapped(sequences)
    else:
        seem_swapped = n_channels != model_channels and n_steps == model_channels
    if seem_swapped:
        raise ValueError(
            f"{name} has {n_steps} time steps of {n_channels} channels: time and channels seem "
            "swapped. Give (samples, time, channels), as x.transpose(0, 2, 1); and one sample "
            "as [x]"
        )
    if model_channels is not None and n_channels != model_channels:
        raise ValueError(f"{name} has {n_channels} channel(s); the model has {model_channels}")
    return block


def _as_matrices(x: UserInput, name: str) -> list[ndarray]:
    """Each sample of ``x`` as an array of (time, channels)."""
    # An array or a pandas Series of objects may hold sequences of any lengths, as a list does.
    is_ragged = isinstance(x, list | tuple) or getattr(x, "dtype", None) == np.dtype(object)
    samples = cast(Iterable[object], x) if is_ragged else as_tensor(x)
    arrays = [as_tensor(sample).detach().cpu().numpy() for sample in samples]
    if not arrays or any(array.ndim not in (1, 2) or array.size == 0 for array in arrays):
        raise ValueError(
            f"{name} must be (samples, time, channels), or a list of (time,) or (time, channels)"
        )
    return [array.reshape(len(array), -1) for array in arrays]


def _seem_swapped(sequences: Sequence[ndarray]) -> bool:
    """Whether training sequences seem to be (channels, time).

    They must be equally long, with more channels than steps. Then they seem so if there are far
    more, or if the values change more smoothly across the channels than along time.
    """
    n_steps, n_channels = sequences[0].shape
    lengths = {len(sequence) for sequence in sequences}
    if n_channels <= n_steps or len(lengths) > 1:
        return False
    if n_channels > _MAX_CHANNELS_PER_STEP * n_steps:
        return True

    x = np.nan_to_num(np.stack(sequences[:_COMPARED_SEQUENCES]).astype(float))
    centred = x - x.mean(0)
    roughness_in_time = np.abs(np.diff(centred, axis=1)).mean()
    roughness_across_channels = np.abs(np.diff(centred, axis=2)).mean()
    return bool(roughness_across_channels < _SWAPPED_ROUGHNESS_RATIO * roughness_in_time)


def _block_of(sequences: list[ndarray], name: str, top_frequency: float = 0.0) -> Block:
    """A block of (time, channels) arrays, which must agree in their channels and fit the limits."""
    channel_counts = {sequence.shape[1] for sequence in sequences}
    if len(channel_counts) > 1:
        raise ValueError(
            f"the sequences of {name} have {min(channel_counts)} to {max(channel_counts)} "
            "channels, and must have equally many: each is (time, channels), so are those swapped?"
        )
    (n_channels,) = channel_counts
    n_steps = max(len(sequence) for sequence in sequences)

    # More channels than steps are left to the check for swapped axes, whose message helps more.
    has_too_many_channels = _MAX_CHANNELS < n_channels <= n_steps
    if has_too_many_channels or n_steps * n_channels > _MAX_VALUES:
        raise ValueError(
            f"a sequence of {name} is over the limit of {_MAX_VALUES:,} values or {_MAX_CHANNELS} "
            "channels: cut it up, or average it"
        )
    return Block(PaddedSequences(sequences, top_frequency), Schema((n_steps, n_channels)))


def from_file(
    path: Path, layout: Layout, model_channels: int | None = None, top_frequency: float = 0.0
) -> Block:
    """Read the sequences in a file of any format, or in a folder of sounds.

    Args:
        path: The file or the folder.
        layout: The user's options for reading, with the model's schema if there is a model.
        model_channels: If the sequences are for a trained model, its number of channels.
        top_frequency: If that model was trained on sounds, where its top band ends; else 0.
    """
    if path.suffix.lower() == ".wav" or is_folder_of_sounds(path):
        if model_channels is not None and not top_frequency:
            raise ValueError(f"{path} holds sounds, but the model was not trained on any")
        return _block_of_sounds(path, top_frequency)

    if _is_ts_file(path):
        sequences, labels = _read_ts(TextFile(path, layout.encoding))
        return replace(from_memory(sequences, model_channels, str(path)), labels=labels)

    if layout.schema is not None and not layout.schema.table:
        layout = replace(layout, schema=None)  # New arrays need not be as long as in training.
    block = reading.read(path, layout)
    if block.schema.table:  # Each row of a table is a sequence of one channel already.
        return block
    x = block.rows[np.arange(len(block.rows))].reshape(-1, *block.schema.shape)
    return replace(from_memory(x, model_channels, str(path)), labels=block.labels)


def _block_of_sounds(path: Path, top_frequency: float) -> Block:
    """A sound's id is its file's name, and its label is the subfolder that it is in."""
    sounds = read_sounds(path, top_frequency)
    block = _block_of(sounds.spectrograms, str(path), sounds.top_frequency)
    return replace(
        block,
        schema=replace(block.schema, id_column="file"),
        labels=sounds.labels(),
        ids=[name.as_posix() for name in sounds.names],
    )


def _is_ts_file(path: Path) -> bool:
    return path.suffix.lower() == ".ts"


class _TsContents(NamedTuple):
    sequences: list[ndarray]
    labels: list[str] | None


def _read_ts(file: TextFile) -> _TsContents:
    """Read the format of sktime and aeon.

    Lines such as "@classLabel true" form its header, and "#" or "%" starts a comment. Every other
    line is a sequence, such as "1,2,?:4,5,6:walk": its channels, and then its label if it has one.
    """
    header: dict[str, str] = {}
    sequences = []
    labels = []
    for line_number, line in enumerate(map(str.strip, file.lines()), 1):
        if not line or line.startswith(("#", "%")):
            continue
        if line.startswith("@"):
            key, *values = line.lower().split()
            header[key] = values[0] if values else ""
            continue

        if header.get("@timestamps") == "true" or header.get("@targetlabel") == "true":
            raise ValueError(f"{file.path}: time stamps and regression targets are not read")
        channels = line.replace("?", "nan").split(":")
        if header.get("@classlabel") == "true":
            labels.append(channels.pop().strip())
        try:
            sequences.append(np.array([channel.split(",") for channel in channels], float).T)
        except ValueError as error:
            raise ValueError(
                f"{file.path}, line {line_number}: channels must be equally long lists of numbers"
            ) from error
    return _TsContents(sequences, labels or None)
