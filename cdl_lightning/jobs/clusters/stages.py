"""The final stages of clustering: partition a sample, and fit a head that assigns all rows."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cdl_lightning.base.adam import descend
from cdl_lightning.base.tensors import class_means, unit_rows
from cdl_lightning.data.rows import Rows
from cdl_lightning.data.statistics import principal_axes
from cdl_lightning.dictionary.neighbours import best_metric
from cdl_lightning.jobs.clusters import partition
from cdl_lightning.jobs.clusters.head import Clusters, rows_and_codes
from cdl_lightning.jobs.sequences.head import Scales, SequenceHead
from cdl_lightning.jobs.sequences.stages import fit_features, standardised_features
from cdl_lightning.model.body import Dictionary
from cdl_lightning.training.state import FitState, Outcome

# The rows that are partitioned; those of sequences.
_ROWS, _SEQUENCES = 6000, 2000
# With this factor, two levels of a category are as far apart as when they are one-hot.
_CATEGORY_WEIGHT = 1 / 1.4
_UNCLEAR = "The rows have no clear clusters: one Gaussian cloud splits about as well."


class Partition(NamedTuple):
    labels: Tensor
    cut_ratio: float
    runners_up: list[int] | None
    """The next best numbers of clusters; None if the number was given."""


def cluster_table(state: FitState, k: int | None) -> Outcome:
    """Plain k-means, since codes add nothing here. The probabilities are a Gaussian mixture's."""
    x, steps = _sample(state, k).load()[0].float(), state.data.preprocessor
    sources = torch.arange(x.shape[1])
    if steps.keeps_columns:
        sources[: len(steps.sources)] = steps.sources
    wild = min(max(5 / len(x), 0.002), 0.01)  # So few rows are no cluster.
    x = x.clamp(*x.quantile(torch.tensor([wild, 1 - wild]), 0, interpolation="nearest"))
    n_values = (x.sort(0).values.diff(dim=0) != 0).sum(0) + 1
    discrete = torch.isin(sources, sources[n_values <= min(12, len(x) // 10)])
    weights = torch.where(discrete, _discrete_weights(x, sources), 1)
    null = partition.without_clusters(x.mul_(weights), state.rng("null"), sources, discrete)
    found = _partition(state, x, x, null, null, k)
    coefficients, intercept = _nearest_mean(x, found.labels)
    head = Clusters(
        classes=tuple(range(len(intercept))),
        coefficients=weights[:, None] * coefficients,
        intercept=intercept,
        uses_codes=False,
    )
    return _finish(state, head, found)


def _discrete_weights(x: Tensor, sources: Tensor) -> Tensor:
    """A column of few values splits any rows cleanly, so it counts only if others go with it."""
    unit = unit_rows((x - x.mean(0)).T)
    correlations = ((unit @ unit.T).abs() * (sources[:, None] != sources)).amax(1)
    strongest = torch.zeros(x.shape[1]).scatter_reduce(0, sources, correlations, "amax")[sources]
    is_category = sources.bincount()[sources] > 1
    weights = ((strongest - 3 / len(x) ** 0.5) / 0.05).clamp(0.1, 1)
    return weights * torch.where(is_category, _CATEGORY_WEIGHT, 1)


def cluster_codes(state: FitState, k: int | None) -> Outcome:
    rows = _sample(state, k)
    dictionary, width = Dictionary.copy_of(state.layer), state.layer.n_features
    features = rows_and_codes(dictionary, *rows.load(dictionary.atoms)).float()
    shape, rng = state.dataset.schema.image_shape, state.rng("neighbours")
    metric = state.data.views.metric or best_metric(rows, shape, rng)
    found = _by_diffusion(state, metric(rows), features[:, width:], k)
    coefficients, intercept = _logistic(features, found.labels)
    head = Clusters(
        classes=tuple(range(len(intercept))),
        coefficients=coefficients,
        intercept=intercept,
        uses_codes=True,
    )
    return _finish(state, head, found)


def cluster_sequences(state: FitState, k: int | None, scales: Scales) -> Outcome:
    """By the principal components of the pooled codes."""
    rows = _sample(state, k, _SEQUENCES)
    describer = fit_features(state, scales)
    blocks, mean, spread = standardised_features(describer, rows)
    axes = principal_axes(features := torch.cat(blocks, 1), 40)[0].T
    x = features @ axes
    found = _by_diffusion(state, unit_rows(x), x[:, :0], k)
    coefficients, intercept = _logistic(x, found.labels)
    coefficients = axes @ coefficients / spread[:, None]
    head = SequenceHead(
        **vars(describer),
        classes=tuple(range(len(intercept))),
        coefficients=coefficients,
        intercept=intercept - mean @ coefficients,
    )
    return _finish(state, head, found)


def _sample(state: FitState, k: int | None, most: int = _ROWS) -> Rows:
    return state.rows.distinct().sample(state.rng("sample"), max(most, 10 * (k or 0)))


def _by_diffusion(state: FitState, points: Tensor, codes: Tensor, k: int | None) -> Partition:
    null = unit_rows(partition.without_clusters(points, state.rng("null")))
    x, null_x = partition.diffused(points, codes), partition.diffused(null, codes[:, :0])
    return _partition(state, points, x, null, null_x, k)


def _partition(
    state: FitState, points: Tensor, x: Tensor, null: Tensor, null_x: Tensor, k: int | None
) -> Partition:
    rng = state.rng("partition")
    best, *others = partition.ranked_counts(points, x, null, null_x, k, rng)
    return Partition(
        labels=partition.k_means(x, best.n_clusters, rng),
        cut_ratio=round(best.cut_ratio, 2),
        runners_up=None if k else [candidate.n_clusters for candidate in others[:3]],
    )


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


def _finish(state: FitState, head: Clusters | SequenceHead, found: Partition) -> Outcome:
    """Give the model the head, with its clusters numbered by their sizes among all rows."""
    head = state.ranks.collect(replace(head, are_clusters=True, temperature=1.0))[0]
    model = replace(state.model, head=head)
    labels = [model.predict(model.block_of(rows)) for rows in state.rows.chunks()]
    counts = torch.from_numpy(np.concatenate(labels)).bincount(minlength=len(head.classes))
    sizes, order = counts.sort(stable=True, descending=True)
    state.head = replace(
        head, coefficients=head.coefficients[:, order], intercept=head.intercept[order]
    )
    return _outcome(found, sizes.tolist(), state.dataset.all_notes)


def _outcome(found: Partition, sizes: list[int], notes: list[str]) -> Outcome:
    chosen: dict[str, object] = {"cut_ratio": found.cut_ratio}
    if found.runners_up is not None:
        chosen["runners_up"] = found.runners_up
    chosen |= {"n_clusters": len(sizes), "cluster_sizes": sizes}

    text = f"{len(sizes)} clusters, of {sizes[0]:,} down to {sizes[-1]:,} rows."
    if found.runners_up:
        runners_up = ", ".join(map(str, found.runners_up))
        text += f" That number was chosen; the runners-up were {runners_up}."
    if found.cut_ratio > partition.CLEAR and len(sizes) > 1:
        notes = [*notes, _UNCLEAR]
        text += f" {_UNCLEAR}"
    return Outcome(chosen=chosen, measured={"result": text, "notes": notes})
