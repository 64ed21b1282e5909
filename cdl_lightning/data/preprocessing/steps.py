"""The steps of preprocessing. Each maps rows to rows, with NaN for a missing entry."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from cdl_lightning.base.tensors import chunk_rows, class_means, unit_rows
from cdl_lightning.data import images, statistics

_MOST_DIRECTIONS, _IMPUTING_AXES = 512, 32


class Step(ABC):
    """A frozen dataclass of plain values and tensors, which is how a model file holds it."""

    keeps_columns: ClassVar[bool] = True
    """Whether each output column still stands for one input column."""

    @classmethod
    def fit(cls, x: Tensor, targets: Tensor | None, **settings: Any) -> Self:
        """The step for training rows ``x``, as the steps before it leave them."""
        return cls(**settings)

    @abstractmethod
    def __call__(self, x: Tensor) -> Tensor: ...

    def invert(self, x: Tensor) -> Tensor:
        raise ValueError(f"this model's preprocessing ({type(self).__name__}) cannot be undone")

    def n_outputs(self, n_inputs: int) -> int:
        return n_inputs


@dataclass(frozen=True)
class Edges(Step):
    """Replaces images by the directions of their edges."""

    image_shape: tuple[int, ...]
    keeps_columns = False

    def __post_init__(self) -> None:
        if not images.has_edges(self.image_shape):
            side = images.MIN_SIDE
            raise ValueError(f"edges needs images of {side}x{side} or more: set image_shape")

    def __call__(self, x: Tensor) -> Tensor:
        return images.edge_features(x, self.image_shape)

    def n_outputs(self, n_inputs: int) -> int:
        return images.n_edge_features(self.image_shape)


@dataclass(frozen=True, eq=False)
class Standardise(Step):
    """Subtracts ``mean`` and divides by ``spread``, where they are given."""

    mean: Tensor | None = None
    spread: Tensor | None = None

    @classmethod
    def fit(cls, x: Tensor, targets: Tensor | None, **settings: Any) -> Self:
        mean, spread = statistics.column_moments(x)
        skip = list(settings["skip"])
        mean[skip] = spread[skip] = 0
        if settings["scale"] == "common":
            spread[:] = (spread.square().sum() / max(1, len(spread) - len(skip))).sqrt()
        spread = torch.where(spread > 0, spread, 1)
        spread[skip] = 1
        is_scaled = settings["scale"] != "none"
        return cls(mean if settings["centre"] else None, spread if is_scaled else None)

    def __call__(self, x: Tensor) -> Tensor:
        x = x if self.mean is None else x - self.mean.to(x)
        return x if self.spread is None else x / self.spread.to(x)

    def invert(self, x: Tensor) -> Tensor:
        x = x if self.spread is None else x * self.spread.to(x)
        return x if self.mean is None else x + self.mean.to(x)


@dataclass(frozen=True)
class Compress(Step):
    """Tames heavy tails."""

    def __call__(self, x: Tensor) -> Tensor:
        return x.asinh()

    def invert(self, x: Tensor) -> Tensor:
        return x.sinh()


@dataclass(frozen=True, eq=False)
class Impute(Step):
    """Fills in missing entries with their mean given the known ones, by probabilistic PCA."""

    mean: Tensor
    loadings: Tensor
    """The leading axes as rows, each as long as its spread is against that of the rest."""

    @classmethod
    def fit(cls, x: Tensor, targets: Tensor | None, **settings: Any) -> Self:
        mean = statistics.column_moments(x := x[:: -(-len(x) // 1000)])[0]
        x = statistics.shortened((x - mean).nan_to_num())
        axes, variances = statistics.principal_axes(x, _IMPUTING_AXES)
        noise = (1.05 * x.square().mean(0).sum() - variances.sum()) / x.shape[1]
        return cls(mean, axes * (variances / noise).sqrt()[:, None])

    def __call__(self, x: Tensor) -> Tensor:
        holed = x.isnan().any(1).nonzero()[:, 0]
        x, axes = x.clone() if len(holed) else x, self.loadings
        for index in holed.split(chunk_rows(axes.numel())) if len(holed) else ():
            rows = x[index].double() - self.mean
            gram = (axes * ~rows.isnan()[:, None]) @ axes.T + torch.eye(len(axes))
            expected = torch.linalg.solve(gram, rows.nan_to_num() @ axes.T) @ axes + self.mean
            x[index] = torch.where(rows.isnan(), expected.to(x), x[index])
        return x

    def invert(self, x: Tensor) -> Tensor:
        return x


@dataclass(frozen=True, eq=False)
class Whiten(Step):
    """Divides out the covariance within classes, plus ``ridge`` times its mean eigenvalue.

    It mixes the columns, so it leaves no entry missing.
    """

    ridge: float
    directions: Tensor
    """The leading eigenvectors, as rows. Any others count as having no variance."""
    variances: Tensor
    """Their eigenvalues, over the mean eigenvalue."""

    @classmethod
    def fit(cls, x: Tensor, targets: Tensor | None, **settings: Any) -> Self:
        x = (unit_rows if settings["of_unit_rows"] else statistics.shortened)(x.nan_to_num())
        if targets is None:
            targets = torch.zeros(len(x), dtype=torch.long)
        x, targets = x[targets >= 0], targets[targets >= 0]
        x = x - class_means(x, targets)[targets]
        step = -(-len(x) // 2048) if x.shape[1] > 2048 else 1  # Keeps the eigenproblem small.
        directions, variances = statistics.principal_axes(x[::step], _MOST_DIRECTIONS)
        return cls(settings["ridge"], directions, variances / x.square().mean())

    def __call__(self, x: Tensor) -> Tensor:
        return self._stretch(x.nan_to_num(), -0.5)

    def invert(self, x: Tensor) -> Tensor:
        return self._stretch(x, 0.5)

    def _stretch(self, x: Tensor, power: float) -> Tensor:
        gains, directions = (1 + self.variances / self.ridge) ** power, self.directions.to(x)
        return x + ((x @ directions.T) * (gains - 1).to(x)) @ directions


@dataclass(frozen=True)
class AppendConstant(Step):
    """Appends ``size`` times the root of the width, so that residuals see sign and length."""

    size: float

    def __call__(self, x: Tensor) -> Tensor:
        return F.pad(x, (0, 1), value=self.size * math.sqrt(x.shape[1]))

    def invert(self, x: Tensor) -> Tensor:
        return x[:, :-1]

    def n_outputs(self, n_inputs: int) -> int:
        return n_inputs + 1


@dataclass(frozen=True)
class UnitLength(Step):
    def __call__(self, x: Tensor) -> Tensor:
        return unit_rows(x.nan_to_num()).masked_fill_(x.isnan(), torch.nan)
