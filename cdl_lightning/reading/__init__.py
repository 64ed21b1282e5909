"""Reading files, frames and arrays as rows of numbers."""

from cdl_lightning.data.schema import Block
from cdl_lightning.reading.files import read, stream
from cdl_lightning.reading.layout import Layout
from cdl_lightning.reading.memory import from_memory, is_frame

__all__ = ["Block", "Layout", "from_memory", "is_frame", "read", "stream"]
