"""The task "features" on a user's own pairs."""

import math
from dataclasses import replace

import torch
from torch import nn

from cdl_lightning.data.dataset import Dataset
from cdl_lightning.jobs.features.job import CodesOnly
from cdl_lightning.jobs.recipe import Recipe
from cdl_lightning.jobs.settings import WHOLE_PIPELINE, steps_for
from cdl_lightning.model.encoder import blank_linear
from cdl_lightning.training.options import DataOptions
from cdl_lightning.training.pair_evaluation import evaluate_pairs
from cdl_lightning.training.plan import DictionaryPlan, Plan
from cdl_lightning.training.pretraining import Pretraining

# By default there is an atom for each feature, up to this many. A code uses at most half of them.
_MOST_ATOMS = 128
_SPARSITY = 32
_BATCH_SIZE = 256
_TEMPERATURE = 0.1
# This is divided by the root of the rows' width.
_LEARNING_RATE = 0.02
# NT-Xent runs for so many epochs, unless that would take more steps than this.
_EPOCHS = 4
_MOST_STEPS = 300
# The linear map has width ** 2 weights. With fewer pairs it would overfit, and so is not trained.
_FEWEST_PAIRS_PER_COLUMN = 4
_WIDEST_TRAINED_MAP = 2048


class PairFeatures(CodesOnly):
    """The pairs' map in closed form; then NT-Xent, which corrects that map and trains the atoms.

    K-SVD runs only if it is asked for. It lowers the error, but partners then share fewer atoms.
    """

    title = "a model of pairs"
    accepts = WHOLE_PIPELINE - {"positives"}

    def plan(self, dataset: Dataset, options: DataOptions, recipe: Recipe, progress: bool) -> Plan:
        defaults = DataOptions(
            batch_size=_BATCH_SIZE, preprocessing=options.pair_preprocessing(dataset), augment=[]
        )
        options = options.with_defaults(defaults)
        width = options.n_features(dataset)
        n_pairs = len(options.split(dataset).train.pairs())
        trains_map = width <= min(n_pairs / _FEWEST_PAIRS_PER_COLUMN, _WIDEST_TRAINED_MAP)

        dictionary = replace(
            _sizes(width, recipe),
            encoder=_identity(width) if trains_map else None,
            pretraining=Pretraining(_TEMPERATURE, learning_rate=_LEARNING_RATE / math.sqrt(width)),
            steps=steps_for(n_pairs, options, _MOST_STEPS, _EPOCHS),
            orthogonal_if_paired=not recipe.refine_iter,
            hides_rows=True,
        )
        notes = () if dataset.classes is None else ("A model of pairs does not use the labels.",)
        return Plan(
            data=options,
            dictionary=dictionary,
            stages=(recipe.refinement(n_iter=0),),
            final_stage=evaluate_pairs,
            notes=notes,
        )


def _sizes(width: int, recipe: Recipe) -> DictionaryPlan:
    n_atoms = recipe.n_atoms or max(recipe.sparsity or 2, min(width, _MOST_ATOMS))
    sparsity = max(1, min(_SPARSITY, width // 2, n_atoms // 2))
    return DictionaryPlan(n_atoms=n_atoms, sparsity=sparsity)


def _identity(width: int) -> nn.Linear:
    linear = blank_linear(width, width, bias=False)
    with torch.no_grad():
        linear.weight.copy_(torch.eye(width))
    return linear
