"""A file for each sample, read as a sequence: sounds, tables or arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from cdl_lightning.data.schema import Block
from cdl_lightning.jobs.sequences.blocks import block_of, block_of_arrays
from cdl_lightning.jobs.sequences.sounds import Hearing, read_sounds
from cdl_lightning.reading import Layout
from cdl_lightning.reading.arrays import map_npy
from cdl_lightning.reading.files import is_table_file, open_table
from cdl_lightning.reading.sounds import SOUND_SUFFIXES

_DOCUMENT_STEMS = ("readme", "license", "licence", "notes")


@dataclass(frozen=True)
class SampleFiles:
    """The files of a data set, and what its folders or its manifest say of each."""

    root: Path
    files: list[Path]
    """Relative to ``root``."""
    labels: Sequence[str] | None = None
    groups: Sequence[str] | None = None
    label_column: str | None = None
    """The manifest's column or the level of folders that gave the labels."""
    id_column: str = "file"
    """What answers call the column of paths."""
    notes: tuple[str, ...] = ()
    copied_columns: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """A manifest's columns ``Layout.keep``."""
    named_by: Path | None = None
    """The manifest or the single file that the user gave, if not the folder ``root``."""

    @classmethod
    def of_one(cls, file: Path) -> Self:
        return cls(file.parent, [Path(file.name)], named_by=file)


def read_sample_files(samples: SampleFiles, layout: Layout, hearing: Hearing | None) -> Block:
    """Read each file as a sequence, whose id is its path.

    Args:
        samples: The files, which must be of one kind.
        layout: Where ``samples`` has no labels or groups, it may name their columns in the files.
        hearing: A model's, if there is one and it was trained on sounds.
    """
    name = str(samples.named_by or samples.root)
    paths = [samples.root / file for file in samples.files]
    kinds = {kind_of_file(path) or "unknown files" for path in paths}
    if len(kinds) > 1:
        raise ValueError(f"the samples in {name} mix {' and '.join(sorted(kinds))}; use one kind")
    (kind,) = kinds
    if layout.schema is not None and (kind == "sounds") != (hearing is not None):
        trained_on = "sounds" if hearing else "no sounds"
        raise ValueError(f"{name} holds {kind}, but the model was trained on {trained_on}")

    if samples.label_column is not None:
        layout = replace(layout, label=None)
    if layout.id == samples.id_column:
        layout = replace(layout, id=None)
    if samples.groups is not None:
        layout = replace(layout, group=None)
    if samples.copied_columns:
        layout = replace(layout, keep=None)
    block = _read_files(paths, kind, layout, hearing, name)
    label_column = block.schema.label_column or samples.label_column
    return replace(
        block,
        schema=replace(
            block.schema, id_column=samples.id_column, has_file_ids=True, label_column=label_column
        ),
        ids=[file.as_posix() for file in samples.files],
        labels=block.labels or samples.labels,
        groups=block.groups or samples.groups,
        copied_columns=block.copied_columns or samples.copied_columns,
        notes=(*samples.notes, *block.notes),
    )


def _read_files(
    paths: list[Path], kind: str, layout: Layout, hearing: Hearing | None, name: str
) -> Block:
    if kind == "tables":
        from cdl_lightning.jobs.sequences.step_tables import read_sample_tables

        layout.refuse(f"the tables in {name}", "id", "key", "samples", "channels_first")
        return read_sample_tables((open_table(path, layout) for path in paths), layout, name)

    layout.refuse(f"the {kind} in {name}", "label", "id", "time", "ignore", "kinds", "key")
    if kind == "arrays":
        return block_of_arrays([map_npy(path) for path in paths], layout, name)
    layout.refuse(f"the sounds in {name}", "channels_first")
    sounds = read_sounds(paths, hearing)
    return block_of(sounds.spectrograms, name, sounds.hearing)


def kind_of_file(file: Path) -> str | None:
    """What messages call such files, or None if it cannot be a sample."""
    suffix = file.suffix.lower()
    if suffix in SOUND_SUFFIXES:
        return "sounds"
    if suffix == ".npy":
        return "arrays"
    if is_table_file(file) and file.stem.lower() not in _DOCUMENT_STEMS:
        return "tables"
    return None
