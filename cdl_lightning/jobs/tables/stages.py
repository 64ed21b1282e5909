"""The plan of a table's classifier, and its stages: place the prototypes, and weigh the columns."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cdl_lightning.base.adam import descend
from cdl_lightning.data.preprocessing import Preprocessing
from cdl_lightning.data.rows import Rows
from cdl_lightning.dictionary.groups import share_atoms
from cdl_lightning.jobs.recipe import Recipe
from cdl_lightning.jobs.settings import MOST_NUMBERS
from cdl_lightning.jobs.tables import head
from cdl_lightning.jobs.tables.head import FEWEST_ROWS, MaternKernel, PrototypeClassifier
from cdl_lightning.model.calibration import is_clearly_lower
from cdl_lightning.training.evaluation import best_on_validation
from cdl_lightning.training.options import DataOptions
from cdl_lightning.training.plan import Plan
from cdl_lightning.training.state import FitState, Outcome

# The kernel needs whole rows.
TABLE_PREPROCESSING = Preprocessing(warp=True, impute=True)
_PROTOTYPES_PER_CLASS = 96
_PROTOTYPE_LIMITS = (512, 1536)
_WEIGHING_STEPS = 25
# The rows that fit the column weights in one step; and the penalties on unequal weights.
_WEIGHING_ROWS, _COLUMN_PULL, _SCALE_PULL = 400, 20.0, 0.3


def plan_table(options: DataOptions, recipe: Recipe, class_sizes: np.ndarray, width: int) -> Plan:
    n_classes = len(class_sizes)
    usual_most = int(np.clip(_PROTOTYPES_PER_CLASS * n_classes, *_PROTOTYPE_LIMITS))
    most = max(n_classes, min(usual_most, MOST_NUMBERS // width))
    n_prototypes = recipe.n_atoms or min(most, int(_most_clusters(class_sizes).sum()))
    share_atoms(n_prototypes, class_sizes)  # This refuses too few.
    steps = _WEIGHING_STEPS if recipe.contrast_steps is None else recipe.contrast_steps
    method = f"kernel ridge on {n_prototypes:,} prototypes"
    return Plan(
        data=options,
        dictionary=None,
        stages=(
            partial(place_prototypes, n_prototypes=n_prototypes),
            partial(weigh_columns, steps=steps),
        ),
        chosen={"n_atoms": n_prototypes, "classifier": method},
        method=method,
    )


def _most_clusters(class_sizes: np.ndarray) -> np.ndarray:
    return (class_sizes // FEWEST_ROWS).clip(1)


def place_prototypes(state: FitState, n_prototypes: int) -> Outcome:
    """Fit the head on the means of clusters of each class's rows.

    In the refit the clusters are found by the kernel that has been learned since.
    """
    rows = state.rows.labelled()
    if isinstance(state.head, PrototypeClassifier):
        kernel = state.head.kernel
    else:
        x, _ = rows.sample(state.rng("prototypes")).load()
        kernel = MaternKernel.plain(x.float())

    rng = state.rng("prototypes")
    quotas = share_atoms(n_prototypes, _most_clusters(state.class_sizes()))
    means = []
    for class_rows, quota in zip(rows.by_class(), quotas, strict=True):
        x = _enough(class_rows, rows, quota, rng)
        means.append(head.cluster_means(x, quota, kernel, rng))
    classes = torch.repeat_interleave(torch.from_numpy(quotas))
    state.head = _fitted_head(state, torch.cat(means), classes, kernel)
    return Outcome(asks_for_refit=True)


def _enough(own: Rows, everyone: Rows, quota: int, rng: np.random.Generator) -> Tensor:
    """A sample of a class's rows; if they are too few to hide one, with the nearest others."""
    own = own.distinct().thinned(rng).sample(rng, 8 * quota)
    x = own.load()[0].float()
    if len(x) >= FEWEST_ROWS:
        return x
    others = everyone.distinct().sample(rng).load()[0].float()
    return others[(others - x.mean(0)).norm(dim=1).argsort()[:FEWEST_ROWS]]


def weigh_columns(state: FitState, steps: int) -> Outcome:
    """Learn a weight for each column, and keep those unless the held-out rows are clearly worse."""
    plain_head = state.head
    assert isinstance(plain_head, PrototypeClassifier)
    if steps:
        weighted_head = _with_learned_weights(state, steps)
        plain_scores, _ = best_on_validation(state, [plain_head], step=0)
        weighted_scores, _ = best_on_validation(state, [weighted_head], step=steps)
        if is_clearly_lower(plain_scores, weighted_scores):
            steps = 0
        else:
            state.head = weighted_head
    return Outcome(
        chosen={"column_weight_steps": steps}, refit=partial(_weigh_columns_again, steps=steps)
    )


def _weigh_columns_again(state: FitState, steps: int) -> None:
    """Only for few rows: among many, the held-out ones would not change the weights."""
    if len(state.rows) <= steps * _WEIGHING_ROWS / 2:
        state.head = _with_learned_weights(state, steps)


def _with_learned_weights(state: FitState, steps: int) -> PrototypeClassifier:
    present = state.head
    assert isinstance(present, PrototypeClassifier)
    rows = state.rows.labelled()
    descent = contrast_columns(rows, len(present.classes), steps, state.rng("contrast"))
    *_, kernel = state.progress.track(descent, steps, "contrast_loss")
    return _fitted_head(state, present.prototypes, present.prototype_classes, kernel)


def _fitted_head(
    state: FitState, prototypes: Tensor, prototype_classes: Tensor, kernel: MaternKernel
) -> PrototypeClassifier:
    """Solve for the coefficients. The calibration of any present head stays."""
    rows = state.rows.labelled().sample(state.rng("coefficients"))
    x, _ = rows.load()
    classes = state.classes()
    labels, intercept = head.centred_one_hot(rows.targets, len(classes), rows.weights)
    weights = torch.from_numpy(rows.weights / rows.usual_repeats())
    # A column matters by how much it adds to the distances.
    spreads = (x.var(0, correction=0) * kernel.column_weights**2).double() + 1e-12
    tensors = {
        "prototypes": prototypes,
        "prototype_classes": prototype_classes,
        "column_weights": kernel.column_weights,
        "ridge": kernel.ridge,
        "coefficients": kernel.coefficients(x, labels, prototypes, weights),
        "intercept": intercept,
        "importance": rows.preprocessor.sources.bincount(spreads / spreads.sum()),
    }
    agreed = {name: state.ranks.first(tensor) for name, tensor in tensors.items()}
    others = {"classes": classes} if state.head is None else vars(state.head)
    return PrototypeClassifier(**others | agreed)


def contrast_columns(
    rows: Rows, n_classes: int, steps: int, rng: np.random.Generator
) -> Iterator[tuple[MaternKernel, float]]:
    """After each step, yield the kernel and the loss. It is that of leave-one-out in a sample."""
    rows = rows.distinct().thinned(rng)
    # Rows that are nearly all of one class say less than their number suggests.
    impurity = 1 - np.square(np.bincount(rows.targets) / len(rows)).sum()
    worth = max(1.0, len(rows) * min(1.0, 8 * impurity))
    start = MaternKernel.plain(rows.sample(rng).load()[0].float())
    # A category's indicators have one weight in common, beside their own.
    sources = rows.preprocessor.sources
    shared = sources.bincount()[sources] > 1
    columns, logs = torch.zeros(2, len(sources)), torch.zeros(3)
    sharpness = 2 + 1.5 * math.log(n_classes)  # It gives the logits about the right size.

    def kernel() -> MaternKernel:
        own = columns[0] + columns[1, sources] * shared
        weights = start.column_weights.float() * (own + logs[0]).exp()
        return MaternKernel(weights, start.ridge.float() * (2 * logs[1]).exp() + 1e-3)

    def loss() -> Tensor:
        sample = rows.sample(rng, _WEIGHING_ROWS)
        sample = sample[rng.permutation(len(sample))[: 2 * _WEIGHING_ROWS]]
        labels, intercept = head.centred_one_hot(sample.targets, n_classes)
        estimates = kernel().leave_one_out(sample.load(columns)[0], labels)
        logits = (estimates + intercept) * sharpness * logs[2].exp()
        pull = _COLUMN_PULL * columns.square().sum() + _SCALE_PULL * logs[:2].square().sum()
        return F.cross_entropy(logits, torch.from_numpy(sample.targets)) + pull / worth

    for value in descend([columns, logs], loss, steps, 0.2):
        with torch.no_grad():
            reached = kernel()
        yield reached, value
