"""Bases by name, for configs and commands."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from cdl_lightning.base import checks
from cdl_lightning.dictionary.bases import transforms

NAMES = ("dct", "fourier", "gabor", "haar", "identity", "pca")


def by_name(name: str, size: transforms.Size, rows: Any, n_atoms: int | None = None) -> Tensor:
    """A basis such as "dct", or a union such as "dct+haar". "pca" is that of ``rows``."""
    parts = [checks.one_of("a basis", part.strip(), *NAMES) for part in name.lower().split("+")]
    count = n_atoms if len(parts) == 1 else None

    def build(part: str) -> Tensor:
        if part == "pca":
            return transforms.pca(rows, count)
        return transforms.dct(size, count) if part == "dct" else getattr(transforms, part)(size)

    atoms = transforms.union(*map(build, parts))
    if n_atoms not in (None, len(atoms)):
        raise ValueError(f"{name!r} has {len(atoms)} atoms at this size, but n_atoms={n_atoms}")
    return atoms
