"""Files to arrays and names."""

from cdl_lightning.data.readers.layout import Block, Layout
from cdl_lightning.data.readers.reading import read, stream

__all__ = ["Block", "Layout", "read", "stream"]
