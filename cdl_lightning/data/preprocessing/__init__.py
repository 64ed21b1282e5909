"""From raw rows to the rows that the dictionary codes."""

from cdl_lightning.data.preprocessing import steps
from cdl_lightning.data.preprocessing.preprocessor import Preprocessing, Preprocessor

# The steps that a model file can name.
STEPS = tuple(k for k in steps.Step.__subclasses__() if k.__module__.startswith(__name__))

__all__ = ["STEPS", "Preprocessing", "Preprocessor"]
