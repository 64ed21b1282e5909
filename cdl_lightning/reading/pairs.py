"""Reading two inputs whose rows pair up by position."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cdl_lightning.base.files import is_path
from cdl_lightning.base.tensors import masked_as_none
from cdl_lightning.data.labels import on_cpu
from cdl_lightning.data.schema import Block, Column, Schema
from cdl_lightning.reading.files import read
from cdl_lightning.reading.layout import Layout, normalise_name
from cdl_lightning.reading.memory import from_memory
from cdl_lightning.reading.usable_rows import drop_rows, empty_rows

# Ids name the pairs if this share of the rows has one of its own that the partners have too.
_SHARED_IDS = 0.95


class PairedBlocks(NamedTuple):
    """Equally many rows, of one width."""

    first: Block
    partners: Block


def name_of(source: object, in_memory: str) -> str:
    """What messages call a source: its path, or else the name of its argument."""
    return str(source) if is_path(source) else in_memory


def read_pairs(x: object, paired: object, layout: Layout, y: object = None) -> PairedBlocks:
    """Read rows and their partners, each from a path or from memory.

    Labels and groups come from ``x``, unless ``y`` or the layout has them as values. The partners'
    columns are matched to those of ``x`` by name, or by position if the two have no name in common.
    ``paired`` may also name an array or a column of vectors within the file ``x``.
    """
    layout = replace(layout, keeps_empty_rows=True)
    name = name_of(x, "x")
    paired_name = name_of(paired, "paired")
    if is_path(x) and _names_a_part(paired):
        first, partners = _read_from_one_file(Path(x), paired_name, layout)
    else:
        first = read_source(x, layout)
        partners = _read_columns_of(first, paired, layout, name, paired_name)
    if y is not None:
        first = replace(first, labels=_one_for_each_row(y, "labels", first))
    if layout.group_values is not None:
        first = replace(first, groups=_one_for_each_row(layout.group_values, "groups", first))
    blocks = PairedBlocks(first, partners)
    if is_path(x) or is_path(paired):
        blocks = _without_empty_rows(blocks, name, paired_name)
    _require_pairs(blocks, name, paired_name)
    return blocks


def read_partners(paired: object, first: Block) -> Block:
    """The same for rows that have been read already, of which none was left out."""
    paired_name = name_of(paired, "paired")
    partners = _read_columns_of(first, paired, Layout(keeps_empty_rows=True), "x", paired_name)
    _require_pairs(PairedBlocks(first, partners), "x", paired_name)
    return partners


def _one_for_each_row(values: object, noun: str, block: Block) -> list:
    cells = np.asarray(masked_as_none(on_cpu(values)), object).ravel().tolist()
    if len(cells) != len(block.rows):
        raise ValueError(f"there are {len(block.rows)} pairs but {len(cells)} {noun}")
    return cells


def _require_pairs(blocks: PairedBlocks, name: str, paired_name: str) -> None:
    require_equal_counts(len(blocks.first.rows), len(blocks.partners.rows), name, paired_name)
    require_same_order(blocks.first.ids, blocks.partners.ids, name, paired_name)


def require_equal_counts(n_rows: int, n_partners: int, name: str, paired_name: str) -> None:
    if n_rows != n_partners:
        raise ValueError(
            f"{name} has {n_rows:,} rows but {paired_name} has {n_partners:,}: pairs need equally "
            "many, since row i of one is the partner of row i of the other"
        )


def require_equal_widths(width: int, partner_width: int, name: str, paired_name: str) -> None:
    if width != partner_width:
        raise ValueError(
            f"{name} has {width:,} features but {paired_name} has {partner_width:,}: both rows of "
            "a pair are coded by one dictionary, so they need the same width"
        )


def _names_a_part(paired: object) -> bool:
    """Whether this is the name of an array or a column, and not of a file or a folder."""
    return isinstance(paired, str) and not Path(paired).suffix and not Path(paired).exists()


def read_source(source: object, layout: Layout) -> Block:
    """Read a path, or data in memory."""
    if is_path(source):
        return read(source, layout)
    return from_memory(source, layout)


def _read_from_one_file(path: Path, part: str, layout: Layout) -> PairedBlocks:
    if path.suffix.lower() in (".npz", ".mat"):
        first = read(path, layout)
        partners = read(path, Layout(key=part, samples=layout.samples))
    else:
        first = read(path, replace(layout, ignore=[*layout.ignore, part]))
        table = read(path, replace(layout, schema=None))
        names = [normalise_name(column.name) for column in table.schema.sources]
        rows = table.rows[:, np.equal(names, normalise_name(part))]
        # As a table, its empty rows are looked for.
        partners = Block(rows, Schema.of_table((Column(part, "vector", size=rows.shape[1]),)))
    require_equal_widths(first.rows.shape[1], partners.rows.shape[1], str(path), repr(part))
    return PairedBlocks(first, partners)


def _read_columns_of(
    first: Block, paired: object, layout: Layout, name: str, paired_name: str
) -> Block:
    # The partners need not have the columns that are no features.
    plain = replace(
        layout, label=None, id=None, group=None, ignore=(), kinds=None, with_labels=False
    )
    by_themselves = read_source(paired, replace(plain, schema=None))
    if shares_a_name(by_themselves, _feature_columns(first)):
        by_name = read_source(paired, replace(plain, schema=first.schema))
        return replace(by_name, ids=by_themselves.ids, texts=by_themselves.texts)

    require_equal_widths(first.rows.shape[1], by_themselves.rows.shape[1], name, paired_name)
    if first.schema.categories or by_themselves.schema.categories:
        raise ValueError(f"{name} and {paired_name} have categories, so name their columns alike")
    if not (first.schema.table and by_themselves.schema.table):
        return by_themselves
    note = f"{paired_name} is matched to {name} by position. New tables need the names in {name}."
    return replace(by_themselves, notes=(*by_themselves.notes, note))


def shares_a_name(partners: Block, names: Iterable[str]) -> bool:
    """Whether the partners have one of these columns. If not, they are matched by position."""
    partner_names = set(map(normalise_name, _feature_columns(partners)))
    return not partner_names.isdisjoint(map(normalise_name, names))


def _feature_columns(block: Block) -> list[str]:
    return [column.name for column in block.schema.table or () if column.features]


def _without_empty_rows(blocks: PairedBlocks, name: str, paired_name: str) -> PairedBlocks:
    """Leave out the tables' empty rows, in such a way that the other rows keep their partners.

    In tables of one length, an empty row stands for a missing half, and its pair is left out. In
    tables of different lengths it is a stray line.
    """
    first_empty, partners_empty = (
        empty_rows(block.rows) if block.schema.table else [] for block in blocks
    )
    if not first_empty and not partners_empty:
        return blocks
    if len(blocks.first.rows) != len(blocks.partners.rows):
        note = f"{len(first_empty) + len(partners_empty):,} row(s) with no values were left out."
    elif len(first_empty) == len(partners_empty) and first_empty != partners_empty:
        raise ValueError(
            f"{name} and {paired_name} have empty rows in different places, so it is unclear "
            "which rows are partners: remove those rows, or their pairs"
        )
    else:
        first_empty = partners_empty = np.union1d(first_empty, partners_empty).astype(int).tolist()
        note = f"{len(first_empty):,} pair(s) with a row that has no values were left out."
    first = drop_rows(blocks.first, first_empty)
    first = replace(first, notes=(*first.notes, note))
    return PairedBlocks(first, drop_rows(blocks.partners, partners_empty))


def require_same_order(
    ids: Sequence[str] | None, partner_ids: Sequence[str] | None, name: str, paired_name: str
) -> None:
    """Refuse ids that seem to name the pairs, as both inputs have nearly the same, but disagree."""
    if not ids or not partner_ids or list(ids) == list(partner_ids):
        return
    n_shared = len(set(ids) & set(partner_ids))
    if n_shared < _SHARED_IDS * len(ids):
        return
    is_different = np.asarray(ids) != np.asarray(partner_ids)
    is_misplaced = is_different & np.isin(ids, partner_ids)
    if is_misplaced.any():
        raise ValueError(
            f"{name} and {paired_name} have the same ids in another order, from "
            f"{ids[is_different.argmax()]!r} on, but rows are paired by position: sort both alike, "
            "or if they are paired already, remove the partners' ids"
        )
