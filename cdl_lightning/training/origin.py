"""What a run was trained on, so that it resumes only on the same."""

from __future__ import annotations

import zlib
from dataclasses import dataclass

from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.preprocessing import Preprocessing
from cdl_lightning.data.split import Split


@dataclass(frozen=True)
class Origin:
    """Plain values, which a checkpoint can hold. None is unknown, and matches anything."""

    size: str | None = None
    checksum: int | None = None
    labels: int | None = None
    preprocessing: str | None = None
    held_out: list[int] | None = None

    @classmethod
    def of(cls, dataset: Dataset, split: Split, steps: Preprocessing | None) -> Origin:
        names = repr(None if dataset.classes is None else dataset.classes.tolist()).encode()
        repeats, steps = dataset.checksum is not None, steps or Preprocessing()
        return cls(
            f"{len(dataset.rows):,} rows of {dataset.schema.n_features:,} features",
            dataset.checksum,
            zlib.crc32(dataset.rows.all_targets.data, zlib.crc32(names)) if repeats else None,
            f"the preprocessing '{steps}' {steps.constant or ''}".strip(),
            split.held_out.index.tolist() if repeats else None,
        )

    def difference(self, other: Origin) -> str | None:
        """The first way in which this run differs from ``other``, in words."""
        for name, text in {
            "size": f"other data: {other.size}, not {self.size}",
            "checksum": "other data: as many rows, but with other values or in another order",
            "labels": "other labels",
            "preprocessing": f"{other.preprocessing}, not {self.preprocessing}",
            "held_out": "other held-out rows: val_fraction or the seed differs",
        }.items():
            ours, theirs = getattr(self, name), getattr(other, name)
            if ours is not None and theirs is not None and ours != theirs:
                return text
        return None
