"""The rows, labels and ids that a run learns from. Nothing changes them."""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy import ndarray

from cdl_lightning.base.seeds import numpy_stream
from cdl_lightning.base.tensors import refuse_infinity
from cdl_lightning.data.block import Block
from cdl_lightning.data.copies import Reordered, repeat_by_chance, row_hashes
from cdl_lightning.data.edges import guess_image_shape
from cdl_lightning.data.labels import UNLABELLED, encode_labels, refuse_measurements
from cdl_lightning.data.rows import Rows
from cdl_lightning.data.schema import Schema


@dataclass(frozen=True, eq=False)
class Dataset:
    rows: Rows
    """Every row, with the number of its class."""
    classes: ndarray | None
    schema: Schema
    checksum: int | None
    """Of the values. None if they are drawn afresh each time that they are read."""
    ids: Sequence[str] | None = None
    name: str = "x"
    notes: tuple[str, ...] = ()
    texts: Sequence[str] | None = None

    @classmethod
    def checked(cls, block: Block, name: str = "x", unlabelled: Any = "auto") -> Dataset:
        """Numbers the classes, and reads every row once to refuse what cannot be learned."""
        classes, targets, n_rows = None, None, len(block.rows)
        if block.labels is not None:
            labels = block.labels.cpu() if torch.is_tensor(block.labels) else block.labels
            classes, targets = encode_labels(labels, unlabelled)
            if len(targets) != n_rows:
                raise ValueError(f"there are {n_rows} rows but {len(targets)} labels")
        if n_rows < 2:
            raise ValueError(f"training needs at least 2 rows, got n_samples={n_rows}")
        rows, schema = Rows(block.rows, targets), block.schema
        hashes = _scan(rows, schema)
        rows, checksum = (
            Rows(block.rows, targets, _originals(rows, hashes)),
            zlib.crc32(hashes.data),
        )
        shape = schema.image_shape
        if shape is not None and (len(shape) not in (2, 3) or math.prod(shape) != rows.n_features):
            raise ValueError(f"image_shape={shape} does not fit rows of {rows.n_features} features")
        if shape is None and not schema.categories:
            shape = guess_image_shape(rows.sample(numpy_stream(0, "shape"), 512).raw())
        return cls(
            rows,
            classes,
            replace(schema, image_shape=shape),
            checksum,
            block.ids,
            name,
            block.notes,
            block.texts,
        )

    def without_labels(self) -> Dataset:
        return replace(self, rows=self.rows.relabelled(None), classes=None)

    def labels(self, rows: Rows) -> ndarray:
        """The labels of some of the rows, None where there is none."""
        names = np.array([*([] if self.classes is None else self.classes.tolist()), None], object)
        return names[rows.targets]

    def class_sizes(self) -> ndarray:
        """The rows in each class; an error if there is nothing to tell apart."""
        if self.classes is None:
            raise ValueError(
                " ".join(["classification needs labels: give y, or --data.label.", *self.notes])
            )
        if len(self.classes) < 2:
            names = self.classes.tolist()
            raise ValueError(
                f"{self.name} has {f'one class, {names[0]!r}' if names else 'no labelled rows'}, "
                "and classification needs two or more; add rows of another class, or look for "
                "anomalies with --task detect"
            )
        targets = self.rows.all_targets
        sizes = np.bincount(targets[targets != UNLABELLED])
        refuse_measurements(self.classes, sizes)
        return sizes

    def __deepcopy__(self, memo: dict) -> Dataset:
        return self


def _scan(rows: Rows, schema: Schema) -> ndarray:
    """Each row's hash."""
    done, informative, hashes = 0, False, np.empty(len(rows), np.uint64)
    for chunk in rows.chunks():
        raw = chunk.raw()
        refuse_infinity(raw, done, schema.columns)
        hashes[chunk.index] = row_hashes(raw.numpy())
        done, informative = done + len(raw), informative or bool(raw.nan_to_num().any())
    if not informative:
        raise ValueError("every value is zero or missing, so there is nothing to learn")
    return hashes


def _originals(rows: Rows, hashes: ndarray) -> ndarray | None:
    ordered = np.sort(hashes)
    if (ordered[1:] != ordered[:-1]).all():
        return None
    _, first, kinds = np.unique(hashes, return_index=True, return_inverse=True)
    sample = rows[np.sort(first)].sample(numpy_stream(0, "copies"), 2000).raw().numpy()
    if repeat_by_chance(sample, np.bincount(kinds)):
        if not isinstance(rows.source, Reordered):
            return None
        _, first, kinds = np.unique(rows.source.order, return_index=True, return_inverse=True)
    return first[kinds].astype(rows.index.dtype)
