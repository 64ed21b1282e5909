"""What the jobs' plans share: groups of settings for ``Job.accepts``, and default limits."""

import math
from dataclasses import fields

from cdl_lightning.training.options import DataOptions
from cdl_lightning.training.pretraining import Pretraining

DATA = frozenset({"val_fraction", "preprocessing", "augment"})
DICTIONARY = frozenset({"n_atoms", "sparsity", "coder", "start", "fixed"})
_OF_THE_LOSS = frozenset(setting.name for setting in fields(Pretraining)) - {"start"}
PRETRAINING = _OF_THE_LOSS | {"steps", "negatives"}
REFINEMENT = frozenset({"refine_iter", "refine_method", "penalty"})
WHOLE_PIPELINE = DATA | DICTIONARY | PRETRAINING | REFINEMENT

# Bounds on a default dictionary: in atoms, and in numbers.
MOST_ATOMS = 4096
MOST_NUMBERS = 2**24


def steps_for(n_rows: int, options: DataOptions, most: int, epochs: int) -> int:
    """``most`` steps of pretraining, or on few rows just so many ``epochs``."""
    return min(most, math.ceil(epochs * n_rows / options.rows_per_step))
