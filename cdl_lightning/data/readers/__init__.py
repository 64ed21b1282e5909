"""Files to arrays and names."""

from cdl_lightning.data.readers.dataset import Dataset, Layout
from cdl_lightning.data.readers.reading import read, stream

__all__ = ["Dataset", "Layout", "read", "stream"]
