"""Broken relations: each cell against what the rest of its row predicts.

Under a Gaussian with mean m and precision P, the cells b of a row x differ from their conditional
mean by ``inv(P[b, b]) @ P[b] @ (x - m)``. A category's indicators are one such block. A row takes
the nearest of a few local Gaussians, and the errors of several bags of them are averaged.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cdl_lightning.kernels import threads

_BAGS, _COMPONENTS, _ROWS, _FEWEST_ROWS, _WIDEST = 8, 16, 4000, 100, 256
# The share of the rows that the second fit leaves out; and the rows' worth of pooled covariance.
_TRIM, _POOLED_ROWS = 0.03, 10
# With a little of the covariance between clusters, a relation among all rows holds in each.
_BETWEEN, _RIDGE, _LEAST_ERROR = 0.15, 1e-3, 0.2


@dataclass(frozen=True, eq=False, kw_only=True)
class Relations:
    """A head holds these fields too. They are None if it judges no relations."""

    centres: Tensor | None = None
    """(bags, components, columns)."""
    predictors: Tensor | None = None
    """(bags, components, columns, columns): from a row's offset to its cells' errors."""
    usual_errors: Tensor | None = None
    """For each input column, about the 95th percentile."""

    def errors(self, x: Tensor) -> Tensor:
        """Each entry less its expected value, where NaN is missing and counts as 0."""
        from cdl_lightning.kernels.relations import cell_errors

        assert self.centres is not None and self.predictors is not None
        rows = x.float().contiguous().numpy()
        model = self.centres.numpy(), self.predictors.numpy()
        out = np.empty_like(rows)

        def work(spans: threads.Spans) -> None:
            scratch = np.empty((3, rows.shape[1]), np.float32)
            for own in (slice(*span) for span in spans):
                cell_errors(rows[own], *model, scratch, out[own])

        threads.share(work, len(rows), 512, cost=4 * x.numel() * self.centres[:, 0].numel())
        return torch.from_numpy(out)

    def relative_errors(self, x: Tensor, sources: Tensor) -> Tensor:
        """(rows, input columns), where ``sources`` has the input column of each of x's."""
        return _sizes(self.errors(x), x, sources) / torch.as_tensor(self.usual_errors)


def fit_relations(
    x: Tensor, sources: Tensor, rng: np.random.Generator, n_components: int = _COMPONENTS
) -> tuple[Relations, Tensor]:
    """And each row's largest relative error, by the bags that have not seen it."""
    if len(x) < _FEWEST_ROWS or x.shape[1] > min(_WIDEST, len(x) // 4) or sources.max() < 1:
        return Relations(), torch.zeros(len(x))
    x, size = x.float(), min(len(x), _ROWS) // 2
    halves = [rng.permutation(len(x))[: 2 * size].reshape(2, size) for _ in range(_BAGS // 2)]
    bags, filled = torch.from_numpy(np.concatenate(halves)), x.where(~x.isnan(), x.nanmean(0))
    filled, kept = filled.nan_to_num(), torch.ones(len(x))
    n_components = int(np.clip(size // (4 * x.shape[1] + 20), 1, n_components))
    centres = filled[bags[:, :n_components]]
    spreads = _sizes(x - x.nanmedian(0).values, x, sources).quantile(0.95, 0) + _LEAST_ERROR
    for _ in range(2):
        centres, predictors = _gaussians(filled[bags], kept[bags], centres, sources)
        errors, counts = torch.zeros_like(x), torch.zeros(len(x), 1)
        for number, bag in enumerate(bags):
            own = Relations(centres=centres[number, None], predictors=predictors[number, None])
            unseen = torch.ones(len(x), 1).index_fill_(0, bag, 0)
            errors, counts = errors + own.errors(x) * unseen, counts + unseen
        sizes = _sizes(errors / counts, x, sources)
        usual = sizes.quantile(0.95, 0) + _LEAST_ERROR
        # A column that the others hardly predict has no relation to break, and counts less.
        usual /= (1 - (usual / spreads).square()).clamp(0.1, 1).sqrt()
        worst = (sizes / usual).amax(1)
        kept = (worst <= worst.quantile(1 - _TRIM)).float()
        filled = x.where(~x.isnan(), -errors / counts)
    return Relations(centres=centres, predictors=predictors, usual_errors=usual), worst


def _sizes(errors: Tensor, x: Tensor, sources: Tensor) -> Tensor:
    squares = errors.masked_fill(x.isnan(), 0).square_()
    return (squares @ F.one_hot(sources).to(squares)).sqrt_()


def _gaussians(x: Tensor, weights: Tensor, centres: Tensor, sources: Tensor) -> Sequence[Tensor]:
    """For each bag of ``x``: k-means from ``centres``, and then each cluster's predictor."""
    for _ in range(4):
        nearest = (2 * x @ centres.mT - centres.square().sum(2)[:, None]).argmax(2)
        members = (F.one_hot(nearest, centres.shape[1]) * weights[..., None]).mT
        counts = members.sum(2, keepdim=True)
        centres = (members @ x + 1e-3 * centres) / (counts + 1e-3)
    offsets = x - centres.gather(1, nearest[..., None].expand_as(x))
    scatters = torch.stack([(offsets * m[..., None]).mT @ offsets for m in members.unbind(1)], 1)
    pooled, prior = scatters.sum(1, keepdim=True) / x.shape[1], _POOLED_ROWS + x.shape[2]
    covariances = ((scatters + prior * pooled) / (counts[..., None] + prior)).double()
    apart = (centres - (weights[..., None] * x).mean(1, keepdim=True)) * counts.sqrt()
    covariances += _BETWEEN * (apart.mT @ apart)[:, None] / x.shape[1]
    precisions = torch.linalg.inv(covariances + _RIDGE * torch.eye(x.shape[2]))
    blocks = precisions * (sources[:, None] == sources)
    return centres, torch.linalg.solve(blocks, precisions).float().contiguous()
