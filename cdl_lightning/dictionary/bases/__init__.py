"""Fixed dictionaries: tensors with unit atoms as rows.

A size is a length, or a (height, width) whose atoms are products of the 1-D ones.
"""

from cdl_lightning.dictionary.bases.named import by_name
from cdl_lightning.dictionary.bases.transforms import (
    dct,
    fourier,
    gabor,
    haar,
    identity,
    pca,
    union,
)

__all__ = ["by_name", "dct", "fourier", "gabor", "haar", "identity", "pca", "union"]
