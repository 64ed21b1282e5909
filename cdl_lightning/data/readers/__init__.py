"""Files to arrays and names."""

from cdl_lightning.data.readers.layout import Block, Layout
from cdl_lightning.data.readers.memory import from_memory
from cdl_lightning.data.readers.reading import read, stream

__all__ = ["Block", "Layout", "from_memory", "read", "stream"]
