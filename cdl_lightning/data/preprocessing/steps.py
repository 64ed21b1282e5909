"""The steps of preprocessing that suit any rows of numbers."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from cdl_lightning.base.tensors import chunk_rows, class_means, has_nan, unit_rows
from cdl_lightning.data import images
from cdl_lightning.data.caches import PicklesWithoutCaches
from cdl_lightning.data.statistics import column_moments, principal_axes, shortened

Scale = Literal["none", "common", "columns"]

# Imputation is fitted on at most this many rows, and keeps this many principal axes.
_MAX_IMPUTING_ROWS = 1000
_MAX_IMPUTING_AXES = 32
# Its noise is the variance beyond those axes plus this share of the total, and so never zero.
_EXTRA_NOISE = 0.05

_MAX_WHITENING_AXES = 512
# Whitening leaves out rows where that keeps its eigenproblem within this size.
_MAX_EIGENPROBLEM = 2048


class Step(PicklesWithoutCaches, ABC):
    """One fitted step of preprocessing. It maps rows to rows, with NaN for a missing entry.

    A step is a frozen dataclass of plain values and tensors, which a model file holds by their
    names. One that learns from the training rows has a class method ``fit``.
    """

    keeps_columns: ClassVar[bool] = True
    """Whether each output column still stands for one input column."""

    @abstractmethod
    def __call__(self, x: Tensor) -> Tensor:
        """The rows after this step, in the same float type. ``x`` is not changed."""

    def invert(self, x: Tensor) -> Tensor:
        """The rows that this step maps to ``x``, as far as they can be recovered."""
        raise ValueError(f"this model's preprocessing ({type(self).__name__}) cannot be undone")

    def n_outputs(self, n_inputs: int) -> int:
        """The width of the output, for input rows of width ``n_inputs``."""
        return n_inputs


@dataclass(frozen=True)
class Edges(Step):
    """Replaces flattened images by their histograms of oriented gradients."""

    image_shape: tuple[int, ...]
    keeps_columns = False

    def __post_init__(self) -> None:
        if not self.image_shape or not images.has_edges(self.image_shape):
            side = images.MIN_SIDE
            raise ValueError(f"edges needs images of {side}x{side} or more: set image_shape")

    def __call__(self, x: Tensor) -> Tensor:
        return images.edge_features(x, self.image_shape)

    def n_outputs(self, n_inputs: int) -> int:
        return images.n_edge_features(self.image_shape)


@dataclass(frozen=True, eq=False)
class Standardise(Step):
    """``(x - mean) / spread`` in each column. Either may be None, and is then left out."""

    mean: Tensor | None = None
    spread: Tensor | None = None

    @classmethod
    def fit(cls, x: Tensor, centre: bool, scale: Scale, skip: Iterable[int]) -> Self:
        """Take the columns' moments, without wild cells. A constant column is never divided by 0.

        Args:
            x: The training rows.
            centre: Whether to subtract the means.
            scale: "columns" divides each column by its standard deviation, and "common" divides
                all by the root mean square of those.
            skip: The columns to leave as they are, since they hold categories.
        """
        skipped = list(skip)
        mean, spread = column_moments(x)
        mean[skipped] = 0
        spread[skipped] = 0
        if scale == "common":
            n_scaled = max(1, len(spread) - len(skipped))
            spread[:] = (spread.square().sum() / n_scaled).sqrt()
        spread = torch.where(spread > 0, spread, 1)
        spread[skipped] = 1
        return cls(mean=mean if centre else None, spread=None if scale == "none" else spread)

    def __call__(self, x: Tensor) -> Tensor:
        if self.mean is not None and self.spread is not None:  # One new tensor serves for both.
            return (x - self.mean.to(x)).div_(self.spread.to(x))
        if self.mean is not None:
            x = x - self.mean.to(x)
        if self.spread is not None:
            x = x / self.spread.to(x)
        return x

    def absorbed_by(self, coefficients: Tensor, intercept: Tensor) -> tuple[Tensor, Tensor]:
        """The linear map of raw rows that equals ``self(x) @ coefficients + intercept``."""
        if self.spread is not None:
            coefficients = coefficients / self.spread[:, None]
        if self.mean is not None:
            intercept = intercept - self.mean.to(coefficients) @ coefficients
        return coefficients, intercept

    def invert(self, x: Tensor) -> Tensor:
        if self.spread is not None:
            x = x * self.spread.to(x)
        if self.mean is not None:
            x = x + self.mean.to(x)
        return x


@dataclass(frozen=True)
class Compress(Step):
    """Takes asinh, which is linear near zero and logarithmic far out, and so tames heavy tails."""

    def __call__(self, x: Tensor) -> Tensor:
        return x.asinh()

    def invert(self, x: Tensor) -> Tensor:
        return x.sinh()


@dataclass(frozen=True, eq=False)
class Impute(Step):
    """Fills in missing entries with their mean given the observed ones, by probabilistic PCA.

    The model is ``x = mean + z W + noise``, with Gaussian factors z. For a row with the diagonal
    mask M, and W the ``loadings``, the expected row is

        mean + (x - mean) M W' (W M W' + I)^-1 W
    """

    mean: Tensor
    loadings: Tensor
    """The leading principal axes as rows, each as long as its spread over that of the noise."""

    @classmethod
    def fit(cls, x: Tensor) -> Self:
        """Fit the model to evenly spaced training rows, in which a gap counts as the mean."""
        sample = x[:: math.ceil(len(x) / _MAX_IMPUTING_ROWS)]
        mean = column_moments(sample).mean
        centred = shortened((sample - mean).nan_to_num())
        axes, variances = principal_axes(centred, _MAX_IMPUTING_AXES)

        total_variance = centred.square().mean(0).sum()
        noise_variance = ((1 + _EXTRA_NOISE) * total_variance - variances.sum()) / x.shape[1]
        return cls(mean, loadings=axes * (variances / noise_variance).sqrt()[:, None])

    def __call__(self, x: Tensor) -> Tensor:
        if not has_nan(x):
            return x
        incomplete_rows = x.isnan().any(1).nonzero()[:, 0]
        filled = x.clone()
        for chunk in incomplete_rows.split(chunk_rows(self.loadings.numel())):
            rows = x[chunk]
            filled[chunk] = torch.where(rows.isnan(), self._expected(rows).to(x), rows)
        return filled

    def _expected(self, x: Tensor) -> Tensor:
        """The expected rows given their observed entries, by the class's formula."""
        centred = x.double() - self.mean
        observed_loadings = self.loadings * ~centred.isnan()[:, None]
        precisions = observed_loadings @ self.loadings.T + torch.eye(len(self.loadings))
        factors = torch.linalg.solve(precisions, centred.nan_to_num() @ self.loadings.T)
        return factors @ self.loadings + self.mean

    def invert(self, x: Tensor) -> Tensor:
        return x


@dataclass(frozen=True, eq=False)
class Whiten(Step):
    """Shrinks the directions in which the rows of one class differ most.

    With C the covariance within classes, divided by its mean eigenvalue, a row is multiplied by
    ``(I + C / ridge) ** -0.5``. A smaller ``ridge`` whitens more. This mixes the columns, so a
    missing entry is taken as zero, and none is missing afterwards.
    """

    ridge: float
    directions: Tensor
    """The leading eigenvectors of C, as rows. Any others count as having no variance."""
    variances: Tensor
    """Their eigenvalues."""

    @classmethod
    def fit(cls, x: Tensor, targets: Tensor | None, ridge: float, of_unit_rows: bool) -> Self:
        """Estimate the covariance within classes from the labelled rows.

        Args:
            x: The training rows.
            targets: Their class numbers. With None, all rows are of one class.
            ridge: As in the class's formula.
            of_unit_rows: Whether to scale the rows to length 1 first, as a later step will.
        """
        x = x.nan_to_num()
        x = unit_rows(x) if of_unit_rows else shortened(x)
        if targets is None:
            targets = torch.zeros(len(x), dtype=torch.long)
        x = x[targets >= 0]
        targets = targets[targets >= 0]
        deviations = x - class_means(x, targets)[targets]

        sample = deviations
        if x.shape[1] > _MAX_EIGENPROBLEM:
            sample = deviations[:: math.ceil(len(x) / _MAX_EIGENPROBLEM)]
        directions, variances = principal_axes(sample, _MAX_WHITENING_AXES)
        mean_eigenvalue = deviations.square().mean()
        return cls(ridge, directions, variances / mean_eigenvalue)

    def __call__(self, x: Tensor) -> Tensor:
        x = x.nan_to_num()
        if x.dtype == torch.float64 and 2 * len(self.directions) >= x.shape[1]:
            return x @ self._matrix.to(x.device)
        return self._times_power(x, -0.5)

    def invert(self, x: Tensor) -> Tensor:
        return self._times_power(x, 0.5)

    def _times_power(self, x: Tensor, power: float) -> Tensor:
        """``x @ (I + C / ridge) ** power``, which changes only the parts along the directions."""
        gains = (1 + self.variances / self.ridge) ** power
        return scaled_along(x, self.directions, gains)

    @cached_property
    def _matrix(self) -> Tensor:
        """The step as one product, for answers. That is less work where the directions are many."""
        identity = torch.eye(self.directions.shape[1], dtype=torch.float64)
        return self._times_power(identity, -0.5)


def scaled_along(x: Tensor, directions: Tensor, gains: Tensor) -> Tensor:
    """The rows, with their part along each of the orthonormal ``directions`` times its gain."""
    directions = directions.to(x)
    components = x @ directions.T
    return x + (components * (gains - 1).to(x)) @ directions


@dataclass(frozen=True)
class AppendConstant(Step):
    """Appends a column that holds ``size`` times the root of the width.

    A code can scale an atom by any factor, so a row and its multiples are otherwise fitted alike.
    With the constant, residuals depend on a row's sign and length too.
    """

    size: float

    def __call__(self, x: Tensor) -> Tensor:
        return F.pad(x, (0, 1), value=self.size * math.sqrt(x.shape[1]))

    def invert(self, x: Tensor) -> Tensor:
        return x[:, :-1]

    def n_outputs(self, n_inputs: int) -> int:
        return n_inputs + 1


@dataclass(frozen=True)
class UnitLength(Step):
    """Scales each row so that its observed entries have length 1. Missing ones stay missing."""

    def __call__(self, x: Tensor) -> Tensor:
        if not has_nan(x):
            return unit_rows(x)
        return unit_rows(x.nan_to_num()).masked_fill_(x.isnan(), torch.nan)
