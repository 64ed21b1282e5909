"""Arrays, lists, .ts files and sounds as sequences: flat rows, with NaN after each one's end."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy import ndarray

from cdl_lightning import reading
from cdl_lightning.base.tensors import as_tensor
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.schema import Block, Schema
from cdl_lightning.reading import Layout
from cdl_lightning.reading.layout import natural_order
from cdl_lightning.reading.sounds import read_sound
from cdl_lightning.reading.text import TextFile

MOST_CHANNELS, MOST_VALUES = 256, 2**22
_BANDS, _HOP, _FRAME, _HIGHEST_FREQUENCY = 24, 0.01, 0.025, 8000.0


class Padded:
    """Sequences of (time, channels), which are padded to one length only when they are read."""

    def __init__(self, sequences: Sequence[ndarray], top_frequency: float = 0.0) -> None:
        self.sequences, self.top_frequency = sequences, top_frequency
        self.shape = len(sequences), max(sequence.size for sequence in sequences)

    def __len__(self) -> int:
        return len(self.sequences)

    def __getitem__(self, index: ndarray) -> ndarray:
        rows = np.full((len(index), self.shape[1]), np.nan)
        for row, number in zip(rows, index, strict=True):
            row[: self.sequences[number].size] = self.sequences[number].ravel()
        return rows


def read_dataset(source: Any, y: Any, layout: Layout, seed: int) -> Dataset | None:
    """Sounds and .ts files are sequences anyway, and other input if the layout says so."""
    is_file = isinstance(source, str | os.PathLike)
    if not (layout.sequences or (is_file and is_own_format(Path(source)))):
        return None
    block = from_file(Path(source), layout) if is_file else from_memory(source)
    name = str(source) if is_file else "x"
    return as_dataset(block if y is None else replace(block, labels=y), name)


def as_dataset(block: Block, name: str, groups: Any = None, unlabelled: Any = "auto") -> Dataset:
    groups = block.groups if groups is None else groups
    return as_sequences(Dataset.checked(block, name, unlabelled, groups))


def as_sequences(dataset: Dataset) -> Dataset:
    """Flat rows are sequences of one channel."""
    schema = dataset.schema
    if schema.categories or len(schema.shape) > 2:
        raise ValueError(f"{dataset.name} has categories or images, so its rows are no sequences")
    shape = (schema.shape[0], schema.n_features // schema.shape[0])
    return replace(dataset, schema=replace(schema, shape=shape, image_shape=None), kind="sequences")


def from_memory(x: Any, n_channels: int | None = None, name: str = "x") -> Block:
    """``n_channels`` is a model's, if the sequences are new."""
    is_list = isinstance(x, list | tuple) or getattr(x, "dtype", None) == np.dtype("O")
    sequences = [as_tensor(s).detach().cpu().numpy() for s in (x if is_list else as_tensor(x))]
    if not len(sequences) or any(each.ndim not in (1, 2) or not each.size for each in sequences):
        raise ValueError(
            f"{name} must be (samples, time, channels), or a list of (time,) or (time, channels)"
        )
    block = _block([each.reshape(len(each), -1) for each in sequences], name)
    n_steps, found = block.schema.shape
    is_new = n_channels is not None
    if found != n_channels == n_steps if is_new else _seem_swapped(block.rows.sequences):
        raise ValueError(
            f"{name} has {n_steps} time steps of {found} channels: time and channels seem swapped. "
            "Give (samples, time, channels), as x.transpose(0, 2, 1); and one sample as [x]"
        )
    if n_channels not in (None, found):
        raise ValueError(f"{name} has {found} channel(s); the model has {n_channels}")
    return block


def _seem_swapped(sequences: Sequence[ndarray]) -> bool:
    """Whether there are far more channels than steps, or more that are smoother than time is."""
    n_steps, n_channels = sequences[0].shape
    if n_channels <= n_steps or len({len(sequence) for sequence in sequences}) > 1:
        return False
    if n_channels > 4 * n_steps:
        return True
    x = np.nan_to_num(np.stack(sequences[:200]).astype(float))
    along_time, along_channels = (np.abs(np.diff(x - x.mean(0), axis=a)).mean() for a in (1, 2))
    return bool(along_channels < 0.8 * along_time)


def _block(sequences: list[ndarray], name: str, top_frequency: float = 0.0) -> Block:
    counts, rows = sorted({each.shape[1] for each in sequences}), Padded(sequences, top_frequency)
    if len(counts) > 1:
        raise ValueError(
            f"the sequences of {name} have {counts[0]} to {counts[-1]} channels, and must have "
            "equally many: each is (time, channels), so are those swapped?"
        )
    if rows.shape[1] > MOST_VALUES or MOST_CHANNELS < counts[0] <= rows.shape[1] // counts[0]:
        raise ValueError(
            f"a sequence of {name} is over the limit of {MOST_VALUES:,} values or {MOST_CHANNELS} "
            "channels: cut it up, or average it"
        )
    return Block(rows, Schema((rows.shape[1] // counts[0], counts[0])))


def is_own_format(path: Path) -> bool:
    return path.suffix.lower() == ".ts" or (path.is_dir() and any(_sounds_in(path)))


def from_file(
    path: Path, layout: Layout, n_channels: int | None = None, top_frequency: float = 0.0
) -> Block:
    """``n_channels`` and ``top_frequency`` are a model's, if the sequences are new."""
    if path.suffix.lower() == ".wav" or (path.is_dir() and any(_sounds_in(path))):
        if n_channels and not top_frequency:
            raise ValueError(f"{path} holds sounds, but the model was not trained on any")
        return _read_sounds(path, top_frequency)
    if path.suffix.lower() == ".ts":
        sequences, labels = _read_ts(TextFile(path, layout.encoding))
        return replace(from_memory(sequences, n_channels, str(path)), labels=labels)
    is_table = layout.schema is None or layout.schema.table
    block = reading.read(path, layout if is_table else replace(layout, schema=None))
    if block.schema.table:
        return block
    x = block.rows[np.arange(len(block.rows))].reshape(-1, *block.schema.shape)
    return replace(from_memory(x, n_channels, str(path)), labels=block.labels)


def _read_ts(file: TextFile) -> tuple[list[ndarray], list[str] | None]:
    """The format of sktime and aeon: channels between colons, and the label last."""
    header, sequences, labels = dict[str, str](), [], []
    for number, line in enumerate(map(str.strip, file.lines()), 1):
        if line.startswith("@"):
            key, *value = line.lower().split()
            header[key] = "".join(value[:1])
        elif line and line[0] not in "#%":
            if "true" in (header.get("@timestamps"), header.get("@targetlabel")):
                raise ValueError(f"{file.path}: time stamps and regression targets are not read")
            channels = line.replace("?", "nan").split(":")
            labels += [channels.pop().strip()] if header.get("@classlabel") == "true" else []
            try:
                sequences.append(np.array([channel.split(",") for channel in channels], float).T)
            except ValueError as error:
                raise ValueError(
                    f"{file.path}, line {number}: channels must be equally long lists of numbers"
                ) from error
    return sequences, labels or None


def _sounds_in(folder: Path) -> Iterator[Path]:
    files = (file for file in folder.rglob("*") if file.suffix.lower() == ".wav")
    names = ((file, file.relative_to(folder).parts) for file in files)
    return (f for f, parts in names if not any(p[0] == "." or p == "__MACOSX" for p in parts))


def _read_sounds(path: Path, top_frequency: float) -> Block:
    """A file's label is the folder that it is in, directly under ``path``."""
    folder = path if path.is_dir() else path.parent
    files = sorted(_sounds_in(path), key=natural_order) if path.is_dir() else [path]
    top = top_frequency or min(_HIGHEST_FREQUENCY, *(read_sound(file).rate / 2 for file in files))
    block = _block([_log_mel(file, top) for file in files], str(path), top)
    names = [file.relative_to(folder) for file in files]
    labels = [name.parts[0] if len(name.parts) > 1 else None for name in names]
    schema, ids = replace(block.schema, id_column="file"), [name.as_posix() for name in names]
    return replace(block, schema=schema, labels=labels if any(labels) else None, ids=ids)


def _log_mel(file: Path, top_frequency: float) -> ndarray:
    """(frames, bands), the same at any sampling rate and loudness."""
    sound = read_sound(file)
    signal = as_tensor(sound.full_scale(), torch.float32)
    signal, size = signal.mean(1) if signal.ndim > 1 else signal, round(_FRAME * sound.rate)
    if not len(signal) or not signal.isfinite().all():
        raise ValueError(f"{file} is empty, or holds samples that are not finite")
    settings: dict[str, Any] = {"pad_mode": "constant", "return_complex": True}
    hop, window = round(_HOP * sound.rate), torch.hann_window(size)
    power = torch.stft(signal - signal.mean(), 2 * size, hop, size, window, **settings).abs() ** 2
    mels = torch.log1p(torch.fft.rfftfreq(2 * size, 1 / sound.rate) / 700)
    spacing = np.log1p(top_frequency / 700) / (_BANDS + 1)
    bands = (1 - (mels / spacing - torch.arange(1, _BANDS + 1)[:, None]).abs()).clamp_min(0) @ power
    return (bands / bands.max().clamp_min(1e-30) + 1e-7).log().T.numpy()
