"""Broken relations: each cell against what the rest of its row predicts.

Under a Gaussian with mean m and precision P, the cells b of a row x differ from their conditional
mean by ``inv(P[b, b]) @ P[b] @ (x - m)``. A category's indicators are one such block. A row takes
the nearest of a few local Gaussians, and the errors of several bags of them are averaged.

A "column" here is one of the input's, and a "feature" one of the preprocessed rows'. ``sources``
has the column of each feature, so the features of a block have the same source.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cdl_lightning.data.rows import Masked
from cdl_lightning.kernels import threads

# Relations are judged between z-scores up to this size. The ensemble sees the larger ones.
_LARGEST_Z_SCORE = 4

# What a table needs for its relations to be fitted.
_FEWEST_ROWS = 100
_ROWS_PER_FEATURE = 4
_MOST_FEATURES = 256

# Each bag is split by k-means into local Gaussians, and the bags' errors are averaged.
_N_BAGS = 8
_MOST_BAG_ROWS = 2000
_MOST_COMPONENTS = 16
# A bag gets one Gaussian for each _ROWS_PER_FEATURE * features + _EXTRA_COMPONENT_ROWS rows.
_EXTRA_COMPONENT_ROWS = 20
_K_MEANS_STEPS = 4
# A centre's last position counts as this many rows, so that an empty cluster stays where it is.
_CENTRE_INERTIA = 1e-3

# The pooled covariance counts in each cluster's as this many rows, and one more for each feature.
_POOLED_ROWS = 10
# With a little of the covariance between clusters, a relation among all rows holds in each.
_BETWEEN_CLUSTERS_WEIGHT = 0.15
_RIDGE = 1e-3

# The second fit leaves out this share of the rows: those that the first fit predicts worst.
_N_FITS = 2
_TRIMMED_SHARE = 0.03

# A column's usual error is this quantile of its errors,
_USUAL_QUANTILE = 0.95
# plus this much, so that a tiny error in an exact relation does not stand out.
_LEAST_USUAL_ERROR = 0.2
# The explained share of a column's variance counts as at least this.
_LEAST_EXPLAINED_SHARE = 0.1

_ROWS_PER_SPAN = 512


@dataclass(frozen=True, eq=False, kw_only=True)
class Relations:
    """Bags of local Gaussians. A head inherits these fields, which are None if it has none."""

    centres: Tensor | None = None
    """(bags, components, features): the means of the Gaussians."""
    predictors: Tensor | None = None
    """(bags, components, features, features): they map a row's offset from a mean to its errors."""
    usual_errors: Tensor | None = None
    """For each input column, about the 95th percentile of its errors."""

    @property
    def has_relations(self) -> bool:
        return self.centres is not None

    def errors(self, x: Tensor) -> Tensor:
        """(rows, features): each entry of ``x`` less its conditional mean.

        NaN marks a missing entry. It counts as 0, so its error is minus its conditional mean.
        """
        from cdl_lightning.kernels.relations import Gaussians, Work, cell_errors

        assert self.centres is not None and self.predictors is not None
        rows = x.float().contiguous().numpy()
        gaussians = Gaussians.of(self.centres.numpy(), self.predictors.numpy())
        n_bags, _, n_features = self.centres.shape
        errors = np.empty_like(rows)

        def work(spans: threads.Spans) -> None:
            scratch = Work.of(gaussians)
            for start, stop in spans:
                cell_errors(rows[start:stop], gaussians, scratch, errors[start:stop])

        cost = 4 * len(rows) * n_bags * n_features**2
        threads.share(work, len(rows), grain=_ROWS_PER_SPAN, cost=cost)
        return torch.from_numpy(errors)

    def relative_errors(self, x: Tensor, sources: Tensor) -> Tensor:
        """(rows, input columns): the size of each cell's error, over its column's usual error.

        Args:
            x: (rows, features), with NaN where an entry is missing.
            sources: The input column of each feature.
        """
        assert self.usual_errors is not None
        return _column_norms(self.errors(x), x, sources) / self.usual_errors


class FittedRelations(NamedTuple):
    relations: Relations
    worst_errors: Tensor
    """Each training row's largest relative error, by the bags that do not hold it."""


class _Clusters(NamedTuple):
    """The result of k-means in each bag."""

    centres: Tensor
    """(bags, components, features)."""
    labels: Tensor
    """(bags, rows): each row's component."""
    memberships: Tensor
    """(bags, components, rows): a row's weight in its own component, and 0 in the others."""
    sizes: Tensor
    """(bags, components, 1): the total weight in each component."""


def relation_inputs(rows: Masked, sources: Tensor) -> Tensor:
    """Preprocessed rows as relations take them: clipped, with NaN for a gap, and no constant."""
    x, mask = rows
    if mask is not None:
        x = x.masked_fill(~mask, torch.nan)
    return x[:, : len(sources)].clamp(-_LARGEST_Z_SCORE, _LARGEST_Z_SCORE)


def fit_relations(
    x: Tensor, sources: Tensor, rng: np.random.Generator, n_components: int = _MOST_COMPONENTS
) -> FittedRelations:
    """Fit the Gaussians, or none if the table is too small or too wide.

    The fit runs twice. The second leaves out the rows that the first predicts worst, and takes the
    first's predictions for the missing entries in place of the features' means.

    Args:
        x: (rows, features) of z-scores, with NaN where an entry is missing.
        sources: The input column of each feature.
        rng: It draws the bags.
        n_components: The most Gaussians in a bag.
    """
    if not _can_fit_relations(x, sources):
        return FittedRelations(Relations(), torch.zeros(len(x)))
    x = x.float()
    is_observed = ~x.isnan()
    bags = _draw_bags(len(x), rng)
    spreads = _high_quantile(_column_norms(x - x.nanmedian(0).values, x, sources))

    filled = x.where(is_observed, x.nanmean(0)).nan_to_num()
    weights = torch.ones(len(x))
    centres = _first_centres(filled, bags, n_components)
    for _ in range(_N_FITS):
        bag_rows = filled[bags]
        clusters = _k_means(bag_rows, weights[bags], centres)
        centres = clusters.centres
        predictors = _predictors(_covariances(bag_rows, weights[bags], clusters), sources)

        errors = _out_of_bag_errors(x, bags, centres, predictors)
        error_norms = _column_norms(errors, x, sources)
        usual_errors = _usual_errors(error_norms, spreads)
        worst_errors = (error_norms / usual_errors).amax(1)

        weights = (worst_errors <= worst_errors.quantile(1 - _TRIMMED_SHARE)).float()
        filled = x.where(is_observed, -errors)
    relations = Relations(centres=centres, predictors=predictors, usual_errors=usual_errors)
    return FittedRelations(relations, worst_errors)


def _can_fit_relations(x: Tensor, sources: Tensor) -> bool:
    n_rows, n_features = x.shape
    if n_rows < max(_FEWEST_ROWS, _ROWS_PER_FEATURE * n_features) or n_features > _MOST_FEATURES:
        return False
    has_two_columns = bool(sources.max() >= 1)
    return has_two_columns


def _draw_bags(n_rows: int, rng: np.random.Generator) -> Tensor:
    """(bags, rows in a bag). They come in disjoint pairs, so a row is in at most half of them."""
    size = min(n_rows // 2, _MOST_BAG_ROWS)
    pairs = [rng.permutation(n_rows)[: 2 * size].reshape(2, size) for _ in range(_N_BAGS // 2)]
    return torch.from_numpy(np.concatenate(pairs))


def _first_centres(x: Tensor, bags: Tensor, most_components: int) -> Tensor:
    """The start of k-means: as many of each bag's rows as the bag can support Gaussians."""
    rows_per_component = _ROWS_PER_FEATURE * x.shape[1] + _EXTRA_COMPONENT_ROWS
    n_components = int(np.clip(bags.shape[1] // rows_per_component, 1, most_components))
    return x[bags[:, :n_components]]


def _k_means(x: Tensor, weights: Tensor, centres: Tensor) -> _Clusters:
    """A few of Lloyd's steps from ``centres``, in all bags at once.

    ``x`` is (bags, rows, features), and ``weights`` is (bags, rows).
    """
    n_components = centres.shape[1]
    for _ in range(_K_MEANS_STEPS):
        # The nearest centre c has the largest 2 x . c - |c|^2.
        labels = (2 * x @ centres.mT - centres.square().sum(2)[:, None]).argmax(2)
        memberships = (F.one_hot(labels, n_components) * weights[..., None]).mT
        sizes = memberships.sum(2, keepdim=True)
        centres = (memberships @ x + _CENTRE_INERTIA * centres) / (sizes + _CENTRE_INERTIA)
    return _Clusters(centres, labels, memberships, sizes)


def _covariances(x: Tensor, weights: Tensor, clusters: _Clusters) -> Tensor:
    """(bags, components, features, features), in float64, for the arguments of ``_k_means``.

    Each cluster's covariance is shrunk toward that pooled over its bag's clusters. Some of the
    covariance between the clusters' centres is then added.
    """
    _, n_rows, n_features = x.shape
    offsets = x - clusters.centres.gather(1, clusters.labels[..., None].expand_as(x))
    scatters = _scatters(offsets * weights.sqrt()[..., None], clusters)
    pooled = scatters.sum(1, keepdim=True) / n_rows
    pooled_rows = _POOLED_ROWS + n_features
    within = (scatters + pooled_rows * pooled) / (clusters.sizes[..., None] + pooled_rows)

    bag_means = (weights[..., None] * x).mean(1, keepdim=True)
    centre_offsets = (clusters.centres - bag_means) * clusters.sizes.sqrt()
    scatter_between = (centre_offsets.mT @ centre_offsets)[:, None]
    return within.double() + _BETWEEN_CLUSTERS_WEIGHT * scatter_between / n_rows


def _scatters(offsets: Tensor, clusters: _Clusters) -> Tensor:
    """(bags, components, features, features): ``O' O`` for the offsets O of each cluster's rows."""
    n_bags, n_components, _ = clusters.centres.shape
    cluster_of_row = (clusters.labels + n_components * torch.arange(n_bags)[:, None]).flatten()
    sorted_offsets = offsets.flatten(0, 1).index_select(0, cluster_of_row.argsort(stable=True))
    row_counts = cluster_of_row.bincount(minlength=n_bags * n_components).tolist()
    scatters = [part.T @ part for part in sorted_offsets.split(row_counts)]
    return torch.stack(scatters).unflatten(0, (n_bags, n_components))


def _predictors(covariances: Tensor, sources: Tensor) -> Tensor:
    """For each Gaussian, the matrix whose rows b are ``inv(P[b, b]) @ P[b]``, for every block b."""
    precisions = torch.linalg.inv(covariances + _RIDGE * torch.eye(len(sources)))
    is_same_block = sources[:, None] == sources
    return torch.linalg.solve(precisions * is_same_block, precisions).float().contiguous()


def _out_of_bag_errors(x: Tensor, bags: Tensor, centres: Tensor, predictors: Tensor) -> Tensor:
    """(rows, features): each row's errors, averaged over the bags that do not hold it."""
    total = torch.zeros_like(x)
    n_bags_without_row = torch.zeros(len(x), 1)
    for number, bag in enumerate(bags):
        one_bag = Relations(centres=centres[number, None], predictors=predictors[number, None])
        is_out_of_bag = torch.ones(len(x), 1).index_fill_(0, bag, 0)
        total += one_bag.errors(x) * is_out_of_bag
        n_bags_without_row += is_out_of_bag
    return total / n_bags_without_row


def _usual_errors(error_norms: Tensor, spreads: Tensor) -> Tensor:
    """For each input column, the error against which a cell's is judged.

    A column that the others hardly predict has no relation to break, and must count less. So its
    usual error is divided by the root of the share of its variance that they explain, which is
    about ``1 - (usual error / spread)^2``.
    """
    usual_errors = _high_quantile(error_norms)
    explained_shares = 1 - (usual_errors / spreads).square()
    return usual_errors / explained_shares.clamp(_LEAST_EXPLAINED_SHARE, 1).sqrt()


def _high_quantile(norms: Tensor) -> Tensor:
    """For each column of ``norms``, a size that few rows exceed, and that is well above zero."""
    quantiles = np.quantile(norms.numpy(), _USUAL_QUANTILE, axis=0)  # Torch would sort them all.
    return torch.from_numpy(quantiles).to(norms) + _LEAST_USUAL_ERROR


def _column_norms(errors: Tensor, x: Tensor, sources: Tensor) -> Tensor:
    """(rows, input columns): the norm of each column's block of errors, or 0 where x is NaN."""
    squares = errors.masked_fill(x.isnan(), 0).square_()
    return (squares @ F.one_hot(sources).to(squares)).sqrt_()
