"""Picks the reader for sequences in any form: arrays, frames, tables, .ts and ARFF files, folders.

In every function, ``layout.schema`` is a trained model's, or None in training.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np

from cdl_lightning import reading
from cdl_lightning.base.files import is_path
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.schema import Block
from cdl_lightning.data.split import grouped_as_sequences
from cdl_lightning.jobs.sequences import frames
from cdl_lightning.jobs.sequences.blocks import block_of_arrays, is_ragged
from cdl_lightning.jobs.sequences.sample_files import SampleFiles, read_sample_files
from cdl_lightning.jobs.sequences.sample_folders import find_sample_files
from cdl_lightning.jobs.sequences.sounds import Hearing
from cdl_lightning.jobs.sequences.ts_files import read_ts
from cdl_lightning.model.body import UserInput
from cdl_lightning.reading import Layout, is_frame
from cdl_lightning.reading.files import is_relational_arff, is_table_file, open_table
from cdl_lightning.reading.long_tables import seems_long
from cdl_lightning.reading.memory import DataFrame
from cdl_lightning.reading.text import TextFile

if TYPE_CHECKING:
    from cdl_lightning.reading.source import Source

_HOW_TO_READ_LONG = (
    "Name its columns with --data.id and --data.time (id= and time= in Python). If each row is a "
    "whole sequence, ignore the columns that are no steps, and give a repeated id as the group"
)


def read_dataset(source: UserInput, y: UserInput, layout: Layout, seed: int) -> Dataset | None:
    """The catalog's reader: training data as sequences, or None if they are something else.

    Args:
        source: A path, or sequences in memory.
        y: Labels that replace the source's own, or None.
        layout: The user's options for reading.
        seed: Unused, since nothing here is random.
    """
    is_long = layout.time and layout.id
    if is_long and layout.sequences is False:
        raise ValueError(
            "--data.id with --data.time reads a table as sequences: leave out --data.sequences "
            "false, or for plain rows leave out --data.time"
        )
    if layout.sequences is None and (is_long or layout.channels_first is not None):
        layout = replace(layout, sequences=True)

    if is_path(source):
        name = str(source)
        block = _from_path(Path(source), layout, y, hearing=None)
    else:
        name = "x"
        block = from_memory(source, layout, y) if layout.sequences else None
    if block is None:
        return None
    if layout.sequences is False:
        raise ValueError(f"{name} holds sequences, so leave out --data.sequences false")
    layout.refuse("sequences", "window", "image_shape")
    layout.check_groups(block, name)
    return as_dataset(block, name, layout.unlabelled)


def as_dataset(block: Block, name: str, unlabelled: object = "auto") -> Dataset:
    """``Dataset.checked``, for sequences, with the block's own groups."""
    return as_sequences(Dataset.checked(block, name, unlabelled, block.groups))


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


def from_memory(x: UserInput, layout: Layout, y: UserInput = None) -> Block:
    """Read an array, a list of arrays or of frames, or one frame.

    Args:
        x: The sequences. A frame has a row for each step, or else a row for each sequence.
        layout: How to read them.
        y: Labels for the block. For a long frame, ``RowOwners.align`` says how they may come.
    """
    if is_frame(x):
        block = _from_frame(x, layout, y)
    elif is_ragged(x) and _are_named_frames(list(cast(Iterable[object], x)), layout):
        block = _with_given(_from_frames(cast(Iterable[DataFrame], x), layout), layout, y)
    else:
        layout.refuse("arrays", "label", "id", "time", "ignore", "kinds")
        block = _with_given(block_of_arrays(x, layout, "x"), layout, y)
    layout.check_groups(block, "x")
    return _checked_for_model(block, layout, "x")


def from_file(path: Path, layout: Layout, hearing: Hearing | None) -> Block:
    """Read new sequences for a model from a file or a folder of any kind.

    Args:
        path: The file or the folder.
        layout: The user's options for reading, with the model's schema.
        hearing: The model's, if it was trained on sounds.
    """
    block = _from_path(path, replace(layout, sequences=True), None, hearing)
    assert block is not None
    return _checked_for_model(block, layout, str(path))


def _checked_for_model(block: Block, layout: Layout, name: str) -> Block:
    if layout.schema is None:
        return block
    n_channels = math.prod(block.schema.shape[1:])
    model_channels = layout.schema.shape[1]
    if n_channels != model_channels:
        raise ValueError(f"{name} has {n_channels} channel(s); the model has {model_channels}")
    return block


def _with_given(block: Block, layout: Layout, y: UserInput) -> Block:
    """The block with the labels and groups that the user gave as values, one for each sample."""
    if y is not None:
        block = replace(block, labels=y)
    if layout.group_values is not None:
        block = replace(block, groups=cast(list[str], layout.group_values))
    return block


# Tables and frames.


def _with_id_of_model(layout: Layout) -> Layout:
    """If the model was trained on a long table, new ones have their ids in the same column."""
    schema = layout.schema
    if layout.id or schema is None or schema.channels is None or schema.has_file_ids:
        return layout
    return replace(layout, id=schema.id_column)


def _is_long(layout: Layout) -> bool:
    """Whether the options or the model say that a table has a row for each step of each id."""
    if not layout.id:
        return False
    return bool(layout.time) or (layout.schema is not None and layout.schema.channels is not None)


def _from_long_table(source: "Source", layout: Layout, y: UserInput) -> Block:
    from cdl_lightning.jobs.sequences.step_tables import read_long_table

    layout.refuse("a long table", "channels_first", "samples")
    block, owners = read_long_table(source, layout)
    if layout.group_values is not None:
        layout = replace(layout, group_values=owners.align(layout.group_values, "group"))
    return _with_given(block, layout, None if y is None else owners.align(y, "label"))


def _require_id(layout: Layout, name: str) -> None:
    """Refuse a table that has a row for each step, if no column of ids is named."""
    if not layout.id:
        raise ValueError(f"{name} seems to have a row for each time step. {_HOW_TO_READ_LONG}")


def _from_frame(frame: DataFrame, layout: Layout, y: UserInput) -> Block:
    if layout.schema is not None and layout.schema.table:
        return _with_given(reading.from_memory(frame, layout), layout, y)

    with_index = frames.with_roles_of_index(frame, layout)
    if layout.schema is None or not frames.has_columns(frame, _with_id_of_model(layout).id):
        layout = with_index
    layout = _with_id_of_model(layout)
    if not _is_long(layout):
        has_named_channels = layout.schema is not None and layout.schema.channels is not None
        if has_named_channels:
            raise ValueError("give a list with a frame for each sample, or (id, time) as the index")
        rows = reading.from_memory(frame, replace(layout, schema=None))
        if layout.time or seems_long(_with_given(rows, layout, y)):
            _require_id(layout, "x")
        elif layout.schema is not None and layout.label is None:  # The model knows no names.
            return _with_given(block_of_arrays(frame, layout, "x"), layout, y)
        else:
            return _with_given(_rows_as_sequences(rows, layout, "x"), layout, y)
    return _from_long_table(frames.frame_source(frame, layout), layout, y)


def _are_named_frames(samples: list[object], layout: Layout) -> bool:
    """Whether each sample is a frame, and its columns' names are to be used."""
    if not samples or not all(map(is_frame, samples)):
        return False
    names = frames.column_names(cast(DataFrame, samples[0]))
    if _is_read_by_position(len(names), layout):
        return False
    channels = layout.schema.channels if layout.schema else None
    if channels and {column.name for column in channels} >= set(map(str, names)):
        return True
    return not layout.channels_first and all(isinstance(name, str) for name in names)


def _is_read_by_position(n_columns: int, layout: Layout) -> bool:
    """Whether a model that knows no names has that many channels, and no option names a column."""
    schema = layout.schema
    if schema is None or schema.channels is not None:
        return False
    return n_columns == schema.shape[1] and not (layout.time or layout.label or layout.ignore)


def _from_frames(samples: Iterable[DataFrame], layout: Layout) -> Block:
    from cdl_lightning.jobs.sequences.step_tables import read_sample_tables

    layout.refuse("a list of frames", "id")
    sources = (frames.frame_source(frame, layout, f"x[{i}]") for i, frame in enumerate(samples))
    return read_sample_tables(sources, layout, "x")


def _rows_as_sequences(rows: Block, layout: Layout, name: str) -> Block:
    """A table's rows as they are, each a sequence of one channel; or an array's samples."""
    if rows.schema.table:
        layout.refuse("a table", "channels_first")
        if sum(column.kind == "vector" for column in rows.schema.table) > 1:
            raise ValueError(
                f"{name} has several columns of lists, which would be joined into one channel: "
                "explode them into a long table, or stack them into an array"
            )
        return rows
    layout.refuse(f"the array in {name}", "id", "ignore", "kinds")
    x = rows.rows[np.arange(len(rows.rows))].reshape(-1, *rows.schema.shape)
    block = block_of_arrays(x, layout, name)
    return replace(block, labels=rows.labels, groups=rows.groups, notes=rows.notes)


# Files and folders.


def _from_path(path: Path, layout: Layout, y: UserInput, hearing: Hearing | None) -> Block | None:
    """The sequences at ``path``. Unless the layout asks for sequences, it may hold none."""
    if path.suffix.lower() == ".ts":
        layout.refuse("a .ts file", "label", "id", "time", "ignore", "kinds", "key")
        layout.refuse("a .ts file, which states its axes", "channels_first")
        return _with_given(read_ts(TextFile(path, layout.encoding)), layout, y)
    if is_relational_arff(path, layout):
        from cdl_lightning.jobs.sequences.arff_files import read_relational_arff

        return _with_given(read_relational_arff(path, layout), layout, y)

    may_list_samples = path.is_dir() or not (layout.sequences is False or _is_long(layout))
    samples = find_sample_files(path, layout) if may_list_samples else None
    if samples is not None:
        return _with_given(read_sample_files(samples, layout, hearing), layout, y)
    if not layout.sequences:
        return None
    return _from_table_or_array(path, layout, y, hearing)


def _from_table_or_array(
    path: Path, layout: Layout, y: UserInput, hearing: Hearing | None
) -> Block:
    """A long table, one sample's table, or a table or an array with a sequence in each row."""
    schema = layout.schema
    if schema is not None and schema.table:
        layout.refuse("a model whose sequences were rows", "time")
        return reading.read(path, layout)
    is_table = is_table_file(path) or (path.is_dir() and not any(path.glob("*.npy")))
    if is_table:
        layout = _with_id_of_model(layout)
    if is_table and schema is not None and schema.channels is not None and not layout.id:
        return _from_single_table(path, layout, hearing)

    if not _is_long(layout):
        # New arrays need not be as long as in training, so they are read without the schema.
        rows = reading.read(path, replace(layout, schema=None))
        if not (layout.time or seems_long(_with_given(rows, layout, y))):
            return _with_given(_rows_as_sequences(rows, layout, str(path)), layout, y)
        _require_id(layout, str(path))
    return _from_long_table(open_table(path, layout), layout, y)


def _from_single_table(path: Path, layout: Layout, hearing: Hearing | None) -> Block:
    """One sample, for a model that was trained on a table for each."""
    from cdl_lightning.jobs.sequences.step_tables import holds_several_sequences

    if holds_several_sequences(open_table(path, layout), layout):
        raise ValueError(f"{path} seems to hold several sequences: name their column with --id")
    return read_sample_files(SampleFiles.of_one(path), layout, hearing)
