"""The head that assigns sequences to classes or clusters."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from cdl_lightning.base.checks import warn
from cdl_lightning.data.schema import Block
from cdl_lightning.jobs.sequences import reading
from cdl_lightning.jobs.sequences.features import SequenceFeatures
from cdl_lightning.model.body import ModelBody, UserInput
from cdl_lightning.model.heads import ClassifyingHead
from cdl_lightning.model.tensor_file import Json
from cdl_lightning.reading import Layout


@dataclass(frozen=True, eq=False, kw_only=True)
class SequenceHead(ClassifyingHead, SequenceFeatures):
    """The logits are ``features @ coefficients + intercept``, with all blocks side by side."""

    input_kind = "sequences"

    coefficients: Tensor
    intercept: Tensor

    def read(self, model: ModelBody, x: UserInput) -> Block:
        """A frame's columns are matched by name."""
        block = reading.from_memory(x, Layout(schema=model.schema))
        warn(block.notes)
        return block

    def read_file(self, path: str, layout: Layout) -> Block:
        return reading.from_file(Path(path), layout, self.top_frequency)

    def evaluate(self, model: ModelBody, x: UserInput, y: UserInput) -> Json:
        """The labels of a long frame may come for each row or by id, as in training."""
        if isinstance(x, Block):
            return super().evaluate(model, x, y)
        block = reading.from_memory(x, Layout(schema=model.schema), y)
        warn(block.notes)
        return super().evaluate(model, block, block.labels)

    def class_logits(self, model: ModelBody, x: Tensor, mask: Tensor | None) -> Tensor:
        features = torch.cat(self.features(x, mask), 1)
        return features.double() @ self.coefficients.double() + self.intercept

    def observed_share(self, raw: Tensor) -> Tensor:
        """A sequence with any value counts as whole, since NaN also pads the shorter ones."""
        return (~raw.isnan()).any(1).double()

    def patterns(self) -> Tensor:
        return self.atoms
