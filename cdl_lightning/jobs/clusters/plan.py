"""Clustering: SimCDL pretraining, a partition of a sample, and a linear head for all rows."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cdl_lightning.base.adam import descend
from cdl_lightning.base.tensors import class_means, unit_rows
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.preprocessing import Preprocessing
from cdl_lightning.data.rows import Rows
from cdl_lightning.data.statistics import principal_axes
from cdl_lightning.dictionary.neighbours import best_metric
from cdl_lightning.jobs.clusters import partition
from cdl_lightning.jobs.clusters.partition import Clusters
from cdl_lightning.jobs.features.plan import plan_features
from cdl_lightning.jobs.recipe import Recipe
from cdl_lightning.jobs.sequences import plan as sequences
from cdl_lightning.model.classifier import Classifier
from cdl_lightning.model.model import Dictionary
from cdl_lightning.training.batches import DataOptions
from cdl_lightning.training.evaluation import Measured
from cdl_lightning.training.state import FitState, Plan

MOST_CLUSTERS, _STEPS = 1000, 80
# Up to this many columns, rows are a table's. The rows that are partitioned; those of sequences.
_TABLE_COLUMNS, _ROWS, _SEQUENCES = 60, 6000, 2000
# With this factor, two levels of a category are as far apart as when they are one-hot.
_CATEGORY_WEIGHT = 1 / 1.4


def plan(dataset: Dataset, data: DataOptions, recipe: Recipe, progress: bool) -> Plan:
    k, schema, n_rows = recipe.n_clusters, dataset.schema, len(dataset.rows.distinct())
    if k and k > min(n_rows, MOST_CLUSTERS):
        limit = (
            f"the {n_rows:,} different rows (n_samples={n_rows})" if k > n_rows else MOST_CLUSTERS
        )
        raise ValueError(f"n_clusters={k} is more than {limit}")
    data = data.filled(val_fraction=0.0)
    if dataset.kind == "sequences":
        result = sequences.plan_atoms(dataset, data, recipe)
        return replace(result, stages=(partial(cluster_sequences, k=k),), evaluate=summarise)
    is_narrow = schema.n_features <= _TABLE_COLUMNS and not schema.image_shape
    has_vectors = any(column.kind == "vector" for column in schema.table or ())
    pretrains = recipe.steps or recipe.asked_of_pretraining(data)
    if (is_narrow or (data.has_mixed_units(dataset) and not has_vectors)) and not pretrains:
        data = data.filled(preprocessing=Preprocessing(centre=True, scale="columns", impute=True))
        result = replace(plan_features(dataset, data, recipe, progress), steps=0)
        own = recipe.refinement(3), partial(cluster_table, k=k)
        return replace(result, stages=own, evaluate=summarise)
    n_atoms = recipe.n_atoms or (4 * k if k and 128 < 4 * k <= n_rows // 2 else None)
    result = plan_features(dataset, data, replace(recipe, n_atoms=n_atoms), progress)
    stages: tuple = (*result.stages, partial(cluster_codes, k=k))
    return replace(result, stages=stages, steps=min(result.steps, _STEPS), evaluate=summarise)


def cluster_table(state: FitState, k: int | None) -> None:
    """Plain k-means, since codes add nothing here. The probabilities are a Gaussian mixture's."""
    x, steps = _sample(state, k).load()[0].float(), state.preprocessor
    sources = torch.arange(x.shape[1])
    if steps.keeps_columns:
        sources[: len(steps.sources)] = steps.sources
    wild = min(max(5 / len(x), 0.002), 0.01)  # So few rows are no cluster.
    x = x.clamp(*x.quantile(torch.tensor([wild, 1 - wild]), 0, interpolation="nearest"))
    n_values = (x.sort(0).values.diff(dim=0) != 0).sum(0) + 1
    discrete = torch.isin(sources, sources[n_values <= min(12, len(x) // 10)])
    weights = torch.where(discrete, _discrete_weights(x, sources), 1)
    null = partition.without_clusters(x.mul_(weights), state.stream("null"), sources, discrete)
    coefficients, intercept = _nearest_mean(x, _labels(state, x, x, null, null, k))
    _set_head(state, _head(state, uses_codes=False), weights[:, None] * coefficients, intercept)


def _discrete_weights(x: Tensor, sources: Tensor) -> Tensor:
    """A column of few values splits any rows cleanly, so it counts only if others go with it."""
    unit = unit_rows((x - x.mean(0)).T)
    correlations = ((unit @ unit.T).abs() * (sources[:, None] != sources)).amax(1)
    strongest = torch.zeros(x.shape[1]).scatter_reduce(0, sources, correlations, "amax")[sources]
    is_category = sources.bincount()[sources] > 1
    weights = ((strongest - 3 / len(x) ** 0.5) / 0.05).clamp(0.1, 1)
    return weights * torch.where(is_category, _CATEGORY_WEIGHT, 1)


def cluster_codes(state: FitState, k: int | None) -> None:
    rows, head = _sample(state, k), _head(state, uses_codes=True)
    dictionary, width = Dictionary.copy_of(state.layer), state.layer.n_features
    features = head.features(dictionary, *rows.load(dictionary.atoms)).float()
    shape, rng = state.dataset.schema.image_shape, state.stream("neighbours")
    metric = state.views.metric or best_metric(rows, shape, rng)
    labels = _by_diffusion(state, metric(rows), features[:, width:], k)
    _set_head(state, head, *_logistic(features, labels))


def cluster_sequences(state: FitState, k: int | None) -> None:
    """By the principal components of the pooled codes."""
    rows = _sample(state, k, _SEQUENCES)
    head = sequences.blank_head(state, state.atoms("cpu"), classes=())
    blocks, mean, spread = sequences.standardised_features(head, state.atoms("cpu"), rows)
    axes = principal_axes(features := torch.cat(blocks, 1), 40)[0].T
    x = features @ axes
    coefficients, intercept = _logistic(x, _by_diffusion(state, unit_rows(x), x[:, :0], k))
    coefficients = axes @ coefficients / spread[:, None]
    _set_head(state, head, coefficients, intercept - mean @ coefficients)


def _sample(state: FitState, k: int | None, most: int = _ROWS) -> Rows:
    return state.rows.distinct().sample(state.stream("sample"), max(most, 10 * (k or 0)))


def _by_diffusion(state: FitState, points: Tensor, codes: Tensor, k: int | None) -> Tensor:
    null = unit_rows(partition.without_clusters(points, state.stream("null")))
    x, null_x = partition.diffused(points, codes), partition.diffused(null, codes[:, :0])
    return _labels(state, points, x, null, null_x, k)


def _labels(
    state: FitState, points: Tensor, x: Tensor, null: Tensor, null_x: Tensor, k: int | None
) -> Tensor:
    rng = state.stream("partition")
    best, *others = partition.ranked_counts(points, x, null, null_x, k, rng)
    state.chosen["cut_ratio"] = round(best.cut_ratio, 2)
    if not k:
        state.chosen["runners_up"] = [candidate.n_clusters for candidate in others[:3]]
    return partition.k_means(x, best.n_clusters, rng)


def _nearest_mean(x: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Linear logits, for Gaussians with the variance that lies between the nearest two means."""
    means = class_means(x, labels)
    rivals = torch.cdist(means, means).fill_diagonal_(torch.inf).argmin(1)
    along = ((x - means[labels]) * unit_rows(means - means[rivals])[labels]).sum(1)
    variance = along.square().mean() + 1e-4 * x.var(0, correction=0).sum() + 1e-12
    return means.T / variance, -means.square().sum(1) / (2 * variance)


def _logistic(x: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Multinomial logistic regression, by gradient steps from the nearest mean."""
    coefficients, intercept = (part.contiguous() for part in _nearest_mean(x, labels))
    rate = 0.3 * float(coefficients.std())

    def loss() -> Tensor:
        return F.cross_entropy(x @ coefficients + intercept, labels)

    list(descend([coefficients, intercept], loss, 30, rate))
    return coefficients.detach(), intercept.detach()


def _head(state: FitState, uses_codes: bool) -> Clusters:
    groups, blank = torch.zeros(state.layer.n_atoms, dtype=torch.long), torch.empty(0)
    return Clusters(groups, (), coefficients=blank, intercept=blank, uses_codes=uses_codes)


def _set_head(state: FitState, head: Classifier, coefficients: Tensor, intercept: Tensor) -> None:
    """Numbers the clusters by their sizes among all rows."""

    def set_to(order: Tensor) -> None:
        fitted = {"coefficients": coefficients[:, order], "intercept": intercept[order]}
        own: dict[str, Any] = state.ranks.collect(fitted)[0]
        classes = tuple(range(len(own["intercept"])))
        state.head = replace(head, classes=classes, temperature=1.0, **own)

    set_to(torch.arange(len(intercept)))
    model = state.model
    found = np.concatenate([model.predict(model.block_of(rows)) for rows in state.rows.chunks()])
    counts = torch.from_numpy(found).bincount(minlength=len(intercept))
    sizes, order = counts.sort(stable=True, descending=True)
    set_to(order)
    state.chosen |= {"n_clusters": len(sizes), "cluster_sizes": sizes.tolist()}


def summarise(state: FitState) -> Measured:
    chosen, notes = state.chosen, state.dataset.all_notes
    sizes = chosen["cluster_sizes"]
    text = f"{len(sizes)} clusters, of {sizes[0]:,} down to {sizes[-1]:,} rows."
    if runners_up := chosen.get("runners_up"):
        text += f" That number was chosen; the runners-up were {', '.join(map(str, runners_up))}."
    if chosen["cut_ratio"] > partition.CLEAR and len(sizes) > 1:
        notes.append("The rows have no clear clusters: one Gaussian cloud splits about as well.")
        text += f" {notes[-1]}"
    return {"held_out": None, "result": text, "notes": notes}
