"""``Preprocessing`` says which steps to take, and fitting it to rows gives a ``Preprocessor``."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from cdl_lightning.base import checks
from cdl_lightning.data.preprocessing.categories import Categories, block_width
from cdl_lightning.data.preprocessing.pair_map import PairMap
from cdl_lightning.data.preprocessing.steps import (
    AppendConstant,
    Compress,
    Edges,
    Impute,
    Scale,
    Standardise,
    Step,
    UnitLength,
    Whiten,
)
from cdl_lightning.data.preprocessing.table_steps import Deviations, Warp
from cdl_lightning.data.schema import Schema

S = TypeVar("S", bound=Step)


@dataclass(frozen=True, eq=False)
class Preprocessor:
    """Fitted steps, which turn raw rows into the rows that the dictionary codes.

    Attributes:
        steps: The steps, in the order in which they are applied. There may be none.
        n_inputs: The width of the raw rows.
    """

    steps: tuple[Step, ...]
    n_inputs: int

    def __call__(
        self, raw: Tensor, complete: Callable[[Tensor, Whiten], Tensor] | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """The rows to code, zero where missing, and their mask (None if nothing is missing).

        Args:
            raw: Raw rows, with NaN for a missing entry.
            complete: Fills in the missing entries just before whitening, which needs whole rows.
                It gets the rows and that step. Without it they count as zeros there.
        """
        x = raw
        for step in self.steps:
            if complete is not None and isinstance(step, Whiten):
                x = complete(x, step)
            x = step(x)
        return masked(x)

    def invert(self, x: Tensor, raw: Tensor | None = None) -> Tensor:
        """Preprocessed rows ``x`` back in the input's units.

        Scaling to unit length forgets each row's length. It can be undone only if the rows are
        estimates of some ``raw`` rows, whose lengths they then get.
        """
        if raw is not None and self.find(UnitLength):
            other_steps = self.without(UnitLength)
            unscaled, _ = other_steps(raw)
            return other_steps.invert(x * unscaled.norm(dim=1, keepdim=True))
        for step in reversed(self.steps):
            x = step.invert(x)
        return x

    @property
    def n_outputs(self) -> int:
        """The width of the preprocessed rows."""
        width = self.n_inputs
        for step in self.steps:
            width = step.n_outputs(width)
        return width

    @property
    def keeps_columns(self) -> bool:
        """Whether each output column still stands for one input column."""
        return all(step.keeps_columns for step in self.steps)

    @property
    def sources(self) -> Tensor:
        """If it ``keeps_columns``: for each output column, the input column that it stands for.

        An appended constant has no entry.
        """
        categories = self.find(Categories)
        if categories is None:
            return torch.arange(self.n_inputs)
        return torch.tensor(categories.sources(self.n_inputs))

    def find(self, kind: type[S]) -> S | None:
        """The first step of this class, or None."""
        return next((step for step in self.steps if isinstance(step, kind)), None)

    def then(self, step: Step) -> Self:
        """These steps, followed by one more."""
        return replace(self, steps=(*self.steps, step))

    def without(self, kind: type[Step]) -> Self:
        """These steps, less those of this class."""
        other_steps = tuple(step for step in self.steps if not isinstance(step, kind))
        return replace(self, steps=other_steps)


def masked(x: Tensor) -> tuple[Tensor, Tensor | None]:
    """``x`` with zeros for NaN, and a mask that is False there; with no NaN, ``x`` and None."""
    if x.sum().isnan():  # One pass with no new tensor, since most rows have no NaN.
        mask = ~x.isnan()
        if x.is_complex():  # An entry is missing whole, even if only one of its parts is NaN.
            return torch.where(mask, x, 0), mask
        return x.nan_to_num(), mask
    return x, None


class _PlannedStep(NamedTuple):
    description: str
    fit: Callable[[Tensor], Step]
    """Makes the step from the training rows, as the steps before it leave them."""


@dataclass(frozen=True)
class Preprocessing:
    """The steps to take, in the order listed. By default only categories are spread out.

    Give it to ``VectorDataModule`` as ``preprocessing``. The fitted steps are saved with the model.

    >>> import torch
    >>> import cdl_lightning as cdl
    >>> steps = cdl.Preprocessing(centre=True, unit=True)
    >>> raw = torch.tensor([[0.0, 0.0], [6.0, 8.0]])
    >>> rows, mask = steps.fit(raw)(raw)
    >>> rows.float()
    tensor([[-0.6000, -0.8000],
            [ 0.6000,  0.8000]])

    Args:
        edges: Replace images by the directions of their edges.
        deviations: For a detector: each cell's deviation in its column, softly clipped at this.
        warp: Map each column to a blend of its z-score and its rank, which suits a table.
        centre: Subtract each column's mean.
        scale: "columns" divides each column by its own spread, "common" divides all by their common
            one, and "none" leaves them.
        compress: Take asinh, which tames heavy tails.
        impute: Fill in missing entries from the known ones, instead of masking them.
        whiten: Divide out the covariance within classes, plus this times its mean eigenvalue.
        pair_map: With ``centre``: shrink what differs within pairs, and stretch what they share.
        constant: Append this times the root of the width, so that residuals see sign and length.
        unit: Scale each row to length 1.
        identifiers: With ``deviations``: the columns in which only an unseen level counts.
        fault_codes: With ``deviations``: pairs of a column and a value that counts as missing.
    """

    edges: bool = False
    centre: bool = False
    scale: Scale = "none"
    compress: bool = False
    whiten: float | None = None
    constant: float = 0.0
    unit: bool = False
    warp: bool = False
    impute: bool = False
    deviations: float | None = None
    identifiers: tuple[int, ...] = ()
    fault_codes: tuple[tuple[int, float], ...] = ()
    pair_map: bool = False

    def __post_init__(self) -> None:
        checks.one_of("scale", self.scale, "none", "common", "columns")
        checks.within("constant", self.constant)
        if self.whiten is not None:
            checks.positive("whiten", self.whiten)
        if self.deviations is not None:
            checks.positive("deviations", self.deviations)
        elif self.identifiers or self.fault_codes:
            raise ValueError("identifiers and fault_codes need deviations")
        if self.pair_map and not self.centre:
            raise ValueError("pair_map needs centre=True")

    def fit(
        self, raw: Tensor, targets: Tensor | None = None, schema: Schema | None = None
    ) -> Preprocessor:
        """Fit each step to the rows as the steps before it leave them.

        Args:
            raw: Raw training rows, with NaN for a missing entry. For ``pair_map``, the second
                half are the partners of the first.
            targets: Their class numbers, if any, for whitening and for categories of many levels.
            schema: What the columns hold; by default plain numbers.

        Returns:
            The fitted steps. Called with raw rows, they give the preprocessed rows and their mask.
        """
        if schema is None:
            schema = Schema(raw.shape[1:])
        steps: list[Step] = []
        x = raw
        for planned in self._plan(schema, targets):
            if steps:  # A step is applied only once a later one needs its output.
                x = steps[-1](x)
            steps.append(planned.fit(x))
        return Preprocessor(tuple(steps), n_inputs=raw.shape[1])

    def n_outputs(self, schema: Schema) -> int:
        """The width that rows of this schema will have after preprocessing, known before a fit.

        :meta private:
        """
        width = schema.n_features
        if self.edges:
            width = Edges(schema.image_shape or ()).n_outputs(width)
        for n_levels in schema.categories.values():
            # A block of indicators takes the place of the category's one column.
            width += block_width(n_levels, has_rarity=bool(self.deviations)) - 1
        if self.constant:
            width += 1
        return width

    def __str__(self) -> str:
        """The steps in words, such as "centred, unit rows"."""
        descriptions = [step.description for step in self._plan(Schema(()), targets=None)]
        if descriptions:
            return ", ".join(descriptions)
        return "none"

    def _plan(self, schema: Schema, targets: Tensor | None) -> Iterator[_PlannedStep]:
        """The steps to fit, in order."""
        yield from self._plan_for_columns(schema, targets)
        if self.compress:
            yield _PlannedStep("tails compressed", lambda x: Compress())
        if self.impute:
            yield _PlannedStep("gaps filled", Impute.fit)
        if self.whiten is not None:
            of_unit_rows = self.unit and not self.constant
            fit = partial(Whiten.fit, targets=targets, ridge=self.whiten, of_unit_rows=of_unit_rows)
            yield _PlannedStep(f"whitened ({self.whiten})", fit)
        if self.pair_map:
            yield _PlannedStep("mapped by the pairs", PairMap.fit)
        if self.constant:
            yield _PlannedStep("constant appended", lambda x: AppendConstant(self.constant))
        if self.unit:
            yield _PlannedStep("unit rows", lambda x: UnitLength())

    def _plan_for_columns(self, schema: Schema, targets: Tensor | None) -> Iterator[_PlannedStep]:
        """The first steps, which depend on what the columns hold. After them all are numbers."""
        categories = schema.categories
        fit: Callable[[Tensor], Step]
        if self.edges:
            yield _PlannedStep("edge directions", lambda x: Edges(schema.image_shape or ()))
        if self.deviations:
            fit = partial(
                Deviations.fit,
                softness=self.deviations,
                schema=schema,
                identifiers=self.identifiers,
                fault_codes=self.fault_codes,
            )
            yield _PlannedStep("deviations", fit)
        if self.warp:
            yield _PlannedStep("columns warped", partial(Warp.fit, categories=categories))
        if self.centre or self.scale != "none":
            fit = partial(Standardise.fit, centre=self.centre, scale=self.scale, skip=categories)
            yield _PlannedStep(self._standardising_in_words(), fit)
        if categories:
            if self.deviations:
                fit = partial(
                    Categories.fit_with_rarities,
                    categories=categories,
                    identifiers=self.identifiers,
                )
            else:
                fit = partial(Categories.fit, targets=targets, categories=categories)
            yield _PlannedStep("categories spread out", fit)

    def _standardising_in_words(self) -> str:
        words = []
        if self.centre:
            words.append("centred")
        if self.scale == "common":
            words.append("scaled")
        if self.scale == "columns":
            words.append("columns scaled")
        return ", ".join(words)
