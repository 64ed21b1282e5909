"""From raw rows to the rows that the dictionary codes."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from cdl_lightning.base import checks
from cdl_lightning.base.tensors import unit_rows
from cdl_lightning.data.edges import MIN_SIDE, edge_features, has_edges, n_edge_features

_MOST_DIRECTIONS = 512


@dataclass(frozen=True)
class Preprocessing:
    """The steps to take, in this order. The default takes none.

    Args:
        edges: Replace images by the directions of their edges.
        centre: Subtract each column's mean.
        scale: Divide each column by its own spread, or all by their common one.
        compress: Take asinh, which tames heavy tails.
        whiten: Divide out the covariance within classes, plus this times its mean eigenvalue.
        constant: Append this times the root of the width, so that residuals see sign and length.
        unit: Scale each row to length 1.
    """

    edges: bool = False
    centre: bool = False
    scale: Literal["none", "common", "columns"] = "none"
    compress: bool = False
    whiten: float | None = None
    constant: float = 0.0
    unit: bool = False

    def __post_init__(self) -> None:
        checks.one_of("scale", self.scale, "none", "common", "columns")
        checks.within("constant", self.constant)
        if self.whiten is not None:
            checks.positive("whiten", self.whiten)

    def __str__(self) -> str:
        names = {
            "edge directions": self.edges,
            "centred": self.centre,
            "columns scaled": self.scale == "columns",
            "scaled": self.scale == "common",
            "tails compressed": self.compress,
            f"whitened ({self.whiten})": self.whiten,
            "constant appended": self.constant,
            "unit rows": self.unit,
        }
        return ", ".join(name for name, taken in names.items() if taken) or "none"


@dataclass(frozen=True, eq=False)
class Preprocessor:
    """``steps`` with the statistics that they need. In raw rows, NaN is a missing entry."""

    steps: Preprocessing
    n_inputs: int
    image_shape: tuple[int, ...] | None = None
    mean: Tensor | None = None
    spread: Tensor | None = None
    directions: Tensor | None = None
    """The leading eigenvectors of the covariance, as rows."""
    variances: Tensor | None = None
    """Their eigenvalues, over the mean eigenvalue."""

    @classmethod
    def fit(
        cls,
        steps: Preprocessing,
        raw: Tensor,
        targets: Tensor | None = None,
        image_shape: tuple[int, ...] | None = None,
    ) -> Preprocessor:
        if steps.edges and not has_edges(image_shape):
            raise ValueError(
                f"edges needs images of at least {MIN_SIDE}x{MIN_SIDE}: set image_shape"
            )
        fitted = cls(steps, raw.shape[1], image_shape)
        if steps.centre or steps.scale != "none":
            mean, spread = column_moments(fitted._described(raw))
            if steps.scale == "common":
                spread = spread.square().mean().sqrt().expand_as(spread)
            spread = torch.where(spread > 0, spread, 1)
            fitted = replace(
                fitted,
                mean=mean if steps.centre else None,
                spread=None if steps.scale == "none" else spread,
            )
        if steps.whiten is not None:
            x = fitted.standardise(raw)[0]
            x = unit_rows(x) if steps.unit and not steps.constant else x
            directions, variances = _within_class_spectrum(x, targets)
            fitted = replace(fitted, directions=directions, variances=variances)
        return fitted

    @property
    def n_outputs(self) -> int:
        return self._width + bool(self.steps.constant)

    @property
    def _width(self) -> int:
        edges = self.steps.edges and self.image_shape
        return n_edge_features(edges) if edges else self.n_inputs

    def __call__(self, raw: Tensor) -> tuple[Tensor, Tensor | None]:
        """The rows to code, zero where missing, and their mask (None if nothing is missing)."""
        return self.finish(*self.standardise(raw))

    def standardise(self, raw: Tensor) -> tuple[Tensor, Tensor | None]:
        """The steps that keep columns apart."""
        x = self._described(raw)
        x = x if self.mean is None else x - self.mean.to(x)
        x = x if self.spread is None else x / self.spread.to(x)
        x = x.asinh() if self.steps.compress else x
        if not x.sum().isnan():
            return x, None
        return x.nan_to_num(), ~x.isnan()

    def finish(self, x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The other steps. Whitening mixes the columns, so no mask survives it."""
        if self.steps.whiten is not None:
            x, mask = self._whiten(x, 1), None
        if self.steps.constant:
            x = F.pad(x, (0, 1), value=self.steps.constant * math.sqrt(self._width))
            mask = None if mask is None else F.pad(mask, (0, 1), value=True)
        return unit_rows(x) if self.steps.unit else x, mask

    def unwhiten(self, rows: Tensor) -> Tensor:
        """Coded rows, or atoms, in standardised columns (and the constant one, if appended)."""
        if self.steps.whiten is None:
            return rows
        return torch.cat([self._whiten(rows[:, : self._width], -1), rows[:, self._width :]], 1)

    def restore(self, rows: Tensor) -> Tensor:
        """Coded rows back in the input's units."""
        if self.steps.edges or self.steps.unit:
            raise ValueError(f"this model's preprocessing ({self.steps}) cannot be undone")
        x = self.unwhiten(rows)[:, : self._width]
        x = x.sinh() if self.steps.compress else x
        x = x if self.spread is None else x * self.spread.to(x)
        return x if self.mean is None else x + self.mean.to(x)

    def _described(self, raw: Tensor) -> Tensor:
        edges = self.steps.edges and self.image_shape
        return edge_features(raw, edges) if edges else raw

    def _whiten(self, x: Tensor, power: int) -> Tensor:
        assert self.directions is not None and self.variances is not None and self.steps.whiten
        # Directions that are not listed count as having no variance, and keep a gain of 1.
        gains = (1 + self.variances / self.steps.whiten) ** (-power / 2)
        directions = self.directions.to(x)
        return x + ((x @ directions.T) * (gains - 1).to(x)) @ directions


def column_moments(raw: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's mean and standard deviation over its known entries; exactly 0 if constant."""
    x = raw.double()
    mean = x.nanmean(0).nan_to_num()
    spread = (x - mean).square_().nanmean(0).nan_to_num().sqrt()
    return mean, torch.where(spread > 1e-13 * mean.abs(), spread, 0)


def has_mixed_units(raw: Tensor) -> bool:
    """Whether the widest column spreads over five times as far as the lower quartile's."""
    spread = column_moments(raw)[1]
    spread = spread[spread > 0]
    return bool(len(spread) and spread.max() > 5 * spread.quantile(0.25, interpolation="lower"))


def principal_axes(x: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """The leading eigenvectors (as rows) and eigenvalues of ``x.T @ x / len(x)``."""
    wide = x.shape[1] > len(x)  # Then the smaller matrix x @ x.T has the same spectrum.
    values, vectors = torch.linalg.eigh((x @ x.T if wide else x.T @ x).double() / len(x))
    keep = (values > 1e-6 * values[-1]).nonzero()[:, 0].flip(0)[:most]
    axes = vectors.T[keep].to(x)
    return unit_rows(axes @ x) if wide else axes, values[keep].to(x)


def _within_class_spectrum(x: Tensor, targets: Tensor | None) -> tuple[Tensor, Tensor]:
    if targets is None:
        targets = torch.zeros(len(x), dtype=torch.long)
    x, targets = x[targets >= 0], targets[targets >= 0]
    sums = x.new_zeros(int(targets.max()) + 1, x.shape[1]).index_add_(0, targets, x)
    x = x - sums[targets] / targets.bincount()[targets, None]
    step = -(-len(x) // 2048) if x.shape[1] > 2048 else 1  # Keeps the eigenproblem small.
    directions, variances = principal_axes(x[::step], _MOST_DIRECTIONS)
    return directions, variances / x.square().mean()
