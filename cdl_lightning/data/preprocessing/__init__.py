"""From raw rows to the rows that the dictionary codes."""

from cdl_lightning.data.preprocessing import steps, table_steps
from cdl_lightning.data.preprocessing.preprocessor import Preprocessing, Preprocessor

# The steps that a model file can name.
STEPS: tuple[type[steps.Step], ...] = (
    steps.Edges,
    table_steps.Deviations,
    table_steps.Warp,
    steps.Standardise,
    table_steps.Categories,
    steps.Compress,
    steps.Impute,
    steps.Whiten,
    steps.AppendConstant,
    steps.UnitLength,
)

__all__ = ["STEPS", "Preprocessing", "Preprocessor"]
