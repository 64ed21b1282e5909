"""From raw rows to the rows that the dictionary codes."""

from cdl_lightning.data.preprocessing.preprocessor import Preprocessor
from cdl_lightning.data.preprocessing.settings import Preprocessing

__all__ = ["Preprocessing", "Preprocessor"]
