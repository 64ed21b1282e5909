"""From raw rows to the rows that the dictionary codes."""

from cdl_lightning.data.preprocessing import categories, pair_map, steps, table_steps
from cdl_lightning.data.preprocessing.preprocessor import Preprocessing, Preprocessor

# The steps that a model file can name.
STEPS: tuple[type[steps.Step], ...] = (
    steps.Edges,
    steps.Standardise,
    steps.Compress,
    steps.Impute,
    steps.Whiten,
    pair_map.PairMap,
    steps.AppendConstant,
    steps.UnitLength,
    table_steps.Warp,
    table_steps.Deviations,
    categories.Categories,
)

__all__ = ["STEPS", "Preprocessing", "Preprocessor"]
