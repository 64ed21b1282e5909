"""A list of fitted steps."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor

from cdl_lightning.data.preprocessing.steps import Step, Whiten
from cdl_lightning.data.preprocessing.table_steps import Categories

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

    def then(self, step: Step) -> Preprocessor:
        return replace(self, steps=(*self.steps, step))

    def without(self, kind: type[Step]) -> Preprocessor:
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

    def invert(self, x: Tensor) -> Tensor:
        """Preprocessed rows back in the input's units."""
        for step in reversed(self.steps):
            x = step.invert(x)
        return x


def masked(x: Tensor) -> tuple[Tensor, Tensor | None]:
    return (x.nan_to_num(), ~x.isnan()) if x.sum().isnan() else (x, None)
