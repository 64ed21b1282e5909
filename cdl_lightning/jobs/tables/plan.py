"""The plan of a table's classifier, and its stages: place the prototypes, and learn the metric."""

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
from cdl_lightning.jobs.recipe import MOST_NUMBERS, Recipe
from cdl_lightning.jobs.tables import head
from cdl_lightning.jobs.tables.head import FEWEST_ROWS, MaternKernel, PrototypeClassifier
from cdl_lightning.model.classifier import is_clearly_lower
from cdl_lightning.training.batches import DataOptions
from cdl_lightning.training.evaluation import best_on_validation
from cdl_lightning.training.pretraining import Pretraining
from cdl_lightning.training.state import FitState, Plan

# The stages need whole rows that end in a constant.
PREPROCESSING = Preprocessing(warp=True, impute=True, constant=2.0)
# The rows that fit the column weights in one step; and the penalties on unequal weights.
_WEIGHING_ROWS, _COLUMN_PULL, _SCALE_PULL = 400, 20.0, 0.3


def plan(data: DataOptions, recipe: Recipe, class_sizes: np.ndarray, width: int) -> Plan:
    n_classes = len(class_sizes)
    most = max(n_classes, min(int(np.clip(96 * n_classes, 512, 1536)), MOST_NUMBERS // width))
    n_atoms = recipe.n_atoms or min(most, int((class_sizes // FEWEST_ROWS).clip(1).sum()))
    share_atoms(n_atoms, class_sizes)  # Refuses too few.
    steps = 25 if recipe.contrast_steps is None else recipe.contrast_steps
    stages = place_prototypes, partial(learn_metric, steps=steps)
    chosen = {"classifier": f"kernel ridge on {n_atoms:,} prototypes"}
    return Plan(data, n_atoms, 1, stages, pretraining=Pretraining(start="random"), chosen=chosen)


def place_prototypes(state: FitState) -> None:
    """Each class's atoms become the means of clusters of its rows, and the head is fitted."""
    state.request_refit()
    rows = state.rows.labelled()
    quotas = share_atoms(state.layer.n_atoms, (state.class_sizes() // FEWEST_ROWS).clip(1))
    if state.is_refitting:
        kernel = _head(state).kernel
    else:
        x = rows.sample(state.stream("prototypes")).load()[0]
        kernel = MaternKernel.plain(x.float()[:, :-1])
    rng, classes = state.stream("prototypes"), zip(rows.by_class(), quotas, strict=True)
    samples = ((_enough(own, rows, quota, rng), quota) for own, quota in classes)
    atoms = torch.cat([head.cluster_means(x, quota, kernel, rng) for x, quota in samples])
    state.layer.set_atoms(state.ranks.first(atoms))
    _fit_head(state, torch.repeat_interleave(torch.from_numpy(quotas)), kernel)


def _enough(own: Rows, everyone: Rows, quota: int, rng: np.random.Generator) -> Tensor:
    """A sample of a class's rows; if they are too few to hide one, with the nearest others."""
    own = own.distinct().thinned(rng).sample(rng, 8 * quota)
    x = own.load()[0].float()
    if len(x) >= FEWEST_ROWS:
        return x
    others = everyone.distinct().sample(rng).load()[0].float()
    return others[(others - x.mean(0)).norm(dim=1).argsort()[:FEWEST_ROWS]]


def learn_metric(state: FitState, steps: int) -> None:
    """Learns a weight for each column, which is kept unless the held-out rows are clearly worse."""
    steps = state.chosen.setdefault("contrast_steps", steps)
    if not steps or (state.is_refitting and len(state.rows) > steps * _WEIGHING_ROWS / 2):
        return  # Among many rows, the held-out ones would not change the metric.
    plain, rng = _head(state), state.stream("contrast")
    descent = contrast_columns(state.rows.labelled(), len(plain.classes), steps, rng)
    *_, kernel = state.track(descent, steps, "contrast_loss")
    _fit_head(state, plain.groups, kernel)
    if not state.is_refitting:
        before, _ = best_on_validation(state, [plain], 0)
        if is_clearly_lower(before, best_on_validation(state, [_head(state)], steps)[0]):
            state.head, state.chosen["contrast_steps"] = plain, 0


def _head(state: FitState) -> PrototypeClassifier:
    assert isinstance(state.head, PrototypeClassifier)
    return state.head


def _fit_head(state: FitState, groups: Tensor, kernel: MaternKernel) -> None:
    """Solves for the coefficients of the layer's atoms. The present head's calibration stays."""
    rows = state.rows.labelled().sample(state.stream("coefficients"))
    x, classes = rows.load()[0], tuple(np.asarray(state.dataset.classes).tolist())
    labels, intercept = head.centred_one_hot(rows.targets, len(classes), rows.weights)
    prototypes = head.prototypes_of(state.atoms("cpu").double(), x[0, -1])
    weights = torch.from_numpy(rows.weights / rows.usual_repeats())
    # A column matters by how much it adds to the distances.
    parts = (x[:, :-1].var(0, correction=0) * kernel.column_weights**2).double() + 1e-12
    fitted = vars(kernel) | {
        "coefficients": kernel.coefficients(x[:, :-1], labels, prototypes, weights),
        "intercept": intercept,
        "importance": state.preprocessor.sources.bincount(parts / parts.sum()),
    }
    kept = vars(state.head) if state.head else {"groups": groups, "classes": classes}
    fitted = {name: state.ranks.first(tensor) for name, tensor in fitted.items()}
    state.head = PrototypeClassifier(**kept | fitted)


def contrast_columns(
    rows: Rows, n_classes: int, steps: int, rng: np.random.Generator
) -> Iterator[tuple[MaternKernel, float]]:
    """After each step, yield the kernel and the loss. It is that of leave-one-out in a sample."""
    rows = rows.distinct().thinned(rng)
    # Rows that are nearly all of one class say less than their number suggests.
    impurity = 1 - np.square(np.bincount(rows.targets) / len(rows)).sum()
    worth = max(1.0, len(rows) * min(1.0, 8 * impurity))
    start = MaternKernel.plain(rows.sample(rng).load()[0][:, :-1].float())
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
        estimates = kernel().leave_one_out(sample.load(columns)[0][:, :-1], labels)
        logits = (estimates + intercept) * sharpness * logs[2].exp()
        pull = _COLUMN_PULL * columns.square().sum() + _SCALE_PULL * logs[:2].square().sum()
        return F.cross_entropy(logits, torch.from_numpy(sample.targets)) + pull / worth

    for value in descend([columns, logs], loss, steps, 0.2):
        with torch.no_grad():
            reached = kernel()
        yield reached, value
