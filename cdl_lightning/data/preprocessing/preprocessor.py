"""Which steps to take, and those steps once they are fitted."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, TypeVar

import torch
from torch import Tensor

from cdl_lightning.base import checks
from cdl_lightning.data.preprocessing import steps, table_steps
from cdl_lightning.data.preprocessing.steps import Step, UnitLength, Whiten
from cdl_lightning.data.preprocessing.table_steps import Categories
from cdl_lightning.data.schema import Schema

S = TypeVar("S", bound=Step)


@dataclass(frozen=True, eq=False)
class Preprocessor:
    steps: tuple[Step, ...]
    n_inputs: int

    @property
    def n_outputs(self) -> int:
        width = self.n_inputs
        for step in self.steps:
            width = step.n_outputs(width)
        return width

    @property
    def keeps_columns(self) -> bool:
        return all(step.keeps_columns for step in self.steps)

    @property
    def sources(self) -> Tensor:
        """If it ``keeps_columns``: the input column behind each output, but for the constant."""
        step = self.find(Categories)
        return torch.tensor(step.sources(self.n_inputs)) if step else torch.arange(self.n_inputs)

    def find(self, kind: type[S]) -> S | None:
        return next((step for step in self.steps if isinstance(step, kind)), None)

    def then(self, step: Step) -> Self:
        return replace(self, steps=(*self.steps, step))

    def without(self, kind: type[Step]) -> Self:
        return replace(self, steps=tuple(s for s in self.steps if not isinstance(s, kind)))

    def __call__(
        self, raw: Tensor, complete: Callable[[Tensor, Whiten], Tensor] | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """The rows to code, zero where missing, and their mask (None if nothing is missing).

        Whitening needs whole rows: ``complete`` fills them in just before it.
        """
        x = raw
        for step in self.steps:
            x = step(complete(x, step) if complete and isinstance(step, Whiten) else x)
        return masked(x)

    def invert(self, x: Tensor, raw: Tensor | None = None) -> Tensor:
        """Preprocessed rows back in the input's units.

        Scaling to unit length can be undone only for estimates of some ``raw`` rows.
        """
        if raw is not None and self.find(UnitLength):
            scaled = self.without(UnitLength)
            return scaled.invert(x * scaled(raw)[0].norm(dim=1, keepdim=True))
        for step in reversed(self.steps):
            x = step.invert(x)
        return x


def masked(x: Tensor) -> tuple[Tensor, Tensor | None]:
    return (x.nan_to_num(), ~x.isnan()) if x.sum().isnan() else (x, None)


@dataclass(frozen=True)
class Preprocessing:
    """The steps to take, in the order listed. By default only categories are spread out.

    Args:
        edges: Replace images by the directions of their edges.
        deviations: For a detector: each cell's deviation in its column, softly clipped at this.
        warp: Map each column to a blend of its z-score and its rank, which suits a table.
        centre: Subtract each column's mean.
        scale: Divide each column by its own spread, or all by their common one.
        compress: Take asinh, which tames heavy tails.
        impute: Fill in missing entries from the known ones, instead of masking them.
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
    warp: bool = False
    impute: bool = False
    deviations: float | None = None

    def __post_init__(self) -> None:
        checks.one_of("scale", self.scale, "none", "common", "columns")
        checks.within("constant", self.constant)
        for name in ("whiten", "deviations"):
            if getattr(self, name) is not None:
                checks.positive(name, getattr(self, name))

    def _steps(self, schema: Schema) -> Iterator[tuple[str, type[steps.Step], dict[str, Any]]]:
        """The name, type and settings of each step."""
        skip = {"skip": schema.categories}
        if self.edges:
            yield "edge directions", steps.Edges, {"image_shape": schema.image_shape}
        if self.deviations:
            own = {"softness": self.deviations, "calendar": schema.calendar}
            yield "deviations", table_steps.Deviations, skip | own
        if self.warp:
            yield "columns warped", table_steps.Warp, skip
        if self.centre or self.scale != "none":
            scaled = {"none": [], "common": ["scaled"], "columns": ["columns scaled"]}[self.scale]
            name = ", ".join(["centred"] * self.centre + scaled)
            yield name, steps.Standardise, {"centre": self.centre, "scale": self.scale} | skip
        if schema.categories:
            by_rarity = {"levels": schema.categories, "by_rarity": bool(self.deviations)}
            yield "categories spread out", table_steps.Categories, by_rarity
        if self.compress:
            yield "tails compressed", steps.Compress, {}
        if self.impute:
            yield "gaps filled", steps.Impute, {}
        if self.whiten is not None:
            of_unit_rows = self.unit and not self.constant
            settings: dict[str, Any] = {"ridge": self.whiten, "of_unit_rows": of_unit_rows}
            yield f"whitened ({self.whiten})", steps.Whiten, settings
        if self.constant:
            yield "constant appended", steps.AppendConstant, {"size": self.constant}
        if self.unit:
            yield "unit rows", steps.UnitLength, {}

    def fit(
        self, raw: Tensor, targets: Tensor | None = None, schema: Schema | None = None
    ) -> Preprocessor:
        fitted, x = Preprocessor((), raw.shape[1]), raw
        for _, kind, settings in self._steps(schema or Schema(raw.shape[1:])):
            x = fitted.steps[-1](x) if fitted.steps else x
            fitted = fitted.then(kind.fit(x, targets, **settings))
        return fitted

    def n_outputs(self, schema: Schema) -> int:
        """The width of the preprocessed rows."""
        width = schema.n_features
        if self.edges:
            width = steps.Edges(schema.image_shape or (0, 0)).n_outputs(width)
        for n_levels in schema.categories.values():
            width += table_steps.block_width(n_levels, bool(self.deviations)) - 1
        return width + bool(self.constant)

    def __str__(self) -> str:
        return ", ".join(name for name, _, _ in self._steps(Schema(()))) or "none"
