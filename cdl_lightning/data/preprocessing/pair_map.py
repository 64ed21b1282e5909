"""The linear map under which the two rows of a pair are most alike, in closed form."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from cdl_lightning.base.tensors import unit_rows
from cdl_lightning.data.preprocessing.steps import Step, scaled_along
from cdl_lightning.data.statistics import principal_axes, shortened

# This share of the pairs, the last, chooses the ridge.
_CHOOSING_SHARE = 0.2
# The candidates, as multiples of the noise's mean eigenvalue. The lowest mean log rank wins.
_RIDGES = (0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
# This ridge serves if there are too few pairs to choose one.
_CAUTIOUS_RIDGE = 3.0
_FEWEST_CHOOSING_PAIRS = 10
_MOST_CHOOSING_PAIRS = 1000
# A direction that no pair shares still counts, since it may tell apart kinds that no pair shows.
_SIGNAL_FLOOR = 0.1
# Wider rows are mapped only within the span of so many principal axes, found from so many rows.
_MOST_AXES = 1024
_MOST_ROWS_FOR_AXES = 2048


@dataclass(frozen=True, eq=False)
class PairMap(Step):
    """Shrinks what differs within pairs, and then stretches what their rows share.

    It is fitted on centred pairs (a, b). With N the covariance of (a - b) / √2, the first part
    whitens by ``(N + ridge * mean eigenvalue of N) ** -0.5``. There the noise has a variance of
    about 1, and the cross-covariance of a and b has the signal's variances λ as its eigenvalues.
    The second part scales each eigenvector by ``sqrt((λ + f) / (1 + λ + f))``, where f is a small
    floor. Both parts are rescaled to leave unchanged any direction that they do not list.

    The map mixes the columns, so a missing entry is taken as zero.
    """

    ridge: float
    noise_directions: Tensor
    """The eigenvectors of N, as rows."""
    noise_gains: Tensor
    signal_directions: Tensor
    """The eigenvectors of the cross-covariance whose λ is above chance, as rows."""
    signal_gains: Tensor

    @classmethod
    def fit(cls, x: Tensor) -> "PairMap":
        """Fit the map, at the ridge under which the last pairs best find each other.

        Args:
            x: Centred rows, and after them the partner of each.
        """
        x = shortened(x.nan_to_num().double()).float()
        basis = None
        if x.shape[1] > _MOST_AXES:
            basis = principal_axes(x[:: math.ceil(len(x) / _MOST_ROWS_FOR_AXES)], _MOST_AXES).axes
            x = x @ basis.T
        first, second = x.chunk(2)

        fitted = _Moments.of(first, second).map_at(_best_ridge(first, second))
        if basis is None:
            return fitted
        return replace(
            fitted,
            noise_directions=fitted.noise_directions @ basis,
            signal_directions=fitted.signal_directions @ basis,
        )

    def __call__(self, x: Tensor) -> Tensor:
        whitened = scaled_along(x.nan_to_num(), self.noise_directions, self.noise_gains)
        return scaled_along(whitened, self.signal_directions, self.signal_gains)

    def invert(self, x: Tensor) -> Tensor:
        whitened = scaled_along(x, self.signal_directions, 1 / self.signal_gains)
        return scaled_along(whitened, self.noise_directions, 1 / self.noise_gains)


@dataclass(frozen=True, eq=False)
class _Moments:
    """The second moments of some pairs in float64, over the mean eigenvalue of their noise."""

    noise_directions: Tensor
    noise_variances: Tensor
    cross_covariance: Tensor
    """Symmetric, and in the basis of the noise's directions."""

    @classmethod
    def of(cls, first: Tensor, second: Tensor) -> Self:
        first = first.double()
        second = second.double()
        differences = first - second
        noise = differences.T @ differences / 2
        # The second term serves where the rows of every pair are equal.
        unit = noise.diagonal().mean() + 1e-6 * first.square().sum(0).mean() + 1e-300
        variances, eigenvectors = torch.linalg.eigh(noise / unit)
        cross_covariance = eigenvectors.T @ (first.T @ second / unit) @ eigenvectors
        return cls(
            noise_directions=eigenvectors.T,
            noise_variances=variances.clamp_min(0),
            cross_covariance=(cross_covariance + cross_covariance.T) / 2,
        )

    def map_at(self, ridge: float) -> PairMap:
        whitening = (self.noise_variances + ridge).rsqrt()
        whitened = whitening[:, None] * self.cross_covariance * whitening
        eigenvalues, eigenvectors = torch.linalg.eigh(whitened)
        # Chance spreads the eigenvalues equally far to both sides of 0, so the lowest measures it.
        signals = eigenvalues + eigenvalues[0].clamp_max(0)
        is_shared = signals > 0
        floored = signals[is_shared] + _SIGNAL_FLOOR
        gains = (floored / (1 + floored)).sqrt()
        floor_gain = math.sqrt(_SIGNAL_FLOOR / (1 + _SIGNAL_FLOOR))
        return PairMap(
            ridge=ridge,
            noise_directions=self.noise_directions.float(),
            noise_gains=(whitening * math.sqrt(ridge)).float(),
            signal_directions=(eigenvectors.T[is_shared] @ self.noise_directions).float(),
            signal_gains=(gains / floor_gain).float(),
        )


def _best_ridge(first: Tensor, second: Tensor) -> float:
    """The ridge at which a map of the earlier pairs ranks the later pairs' partners highest."""
    n_choosing = min(int(_CHOOSING_SHARE * len(first)), _MOST_CHOOSING_PAIRS)
    if n_choosing < _FEWEST_CHOOSING_PAIRS:
        return _CAUTIOUS_RIDGE
    moments = _Moments.of(first[:-n_choosing], second[:-n_choosing])

    def mean_log_rank(ridge: float) -> float:
        pair_map = moments.map_at(ridge)
        queries = unit_rows(pair_map(first[-n_choosing:]))
        cosines = queries @ unit_rows(pair_map(second[-n_choosing:])).T
        ranks = (cosines >= cosines.diagonal()[:, None]).sum(1)
        return float(ranks.log().mean())

    return min(reversed(_RIDGES), key=mean_log_rank)  # A tie goes to the mildest map.
