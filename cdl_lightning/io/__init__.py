"""Files to arrays and names."""

from cdl_lightning.io.dataset import Dataset, Layout
from cdl_lightning.io.reading import read, stream

__all__ = ["Dataset", "Layout", "read", "stream"]
