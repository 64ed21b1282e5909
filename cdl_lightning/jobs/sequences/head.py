"""The head that assigns sequences to classes or clusters."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from cdl_lightning.base.checks import warn
from cdl_lightning.data.rows import Rows
from cdl_lightning.data.schema import Block
from cdl_lightning.jobs.sequences import reading
from cdl_lightning.jobs.sequences.evidence import evidence_of
from cdl_lightning.jobs.sequences.features import SequenceFeatures
from cdl_lightning.model.body import Chunk, ModelBody, UserInput
from cdl_lightning.model.heads import ClassifyingHead
from cdl_lightning.model.tensor_file import Json
from cdl_lightning.reading import Layout

# A sequence has some 15,000 features however short it is, so only this many are held at once.
_SEQUENCES_AT_ONCE = 256


@dataclass(frozen=True, eq=False, kw_only=True)
class SequenceHead(ClassifyingHead, SequenceFeatures):
    """The logits are ``features @ coefficients + intercept``, with all blocks side by side."""

    input_kind = "sequences"

    coefficients: Tensor
    intercept: Tensor

    def read(self, model: ModelBody, x: UserInput) -> Block:
        """A frame's columns are matched by name."""
        return self._read_and_warn(model, x)

    def read_file(self, path: str, layout: Layout) -> Block:
        return self._with_notes(reading.from_file(Path(path), layout, self.hearing))

    def evaluate(self, model: ModelBody, x: UserInput, y: UserInput) -> Json:
        """The labels of a long frame may come for each row or by id, as in training."""
        if isinstance(x, Block):
            return super().evaluate(model, x, y)
        block = self._read_and_warn(model, x, y)
        return super().evaluate(model, block, block.labels)

    def _read_and_warn(self, model: ModelBody, x: UserInput, y: UserInput = None) -> Block:
        block = self._with_notes(reading.from_memory(x, Layout(schema=model.schema), y))
        warn(block.notes)
        return block

    def _with_notes(self, block: Block) -> Block:
        return replace(block, notes=(*block.notes, *self.notes_on(Rows(block.rows))))

    def class_logits(self, model: ModelBody, x: Tensor, mask: Tensor | None) -> Tensor:
        logits = []
        for start in range(0, max(len(x), 1), _SEQUENCES_AT_ONCE):
            rows = slice(start, start + _SEQUENCES_AT_ONCE)
            features = torch.cat(self.features(x[rows], None if mask is None else mask[rows]), 1)
            logits.append(features.double() @ self.coefficients.double() + self.intercept)
        return torch.cat(logits)

    def _posterior_logits(self, model: ModelBody, chunk: Chunk) -> Tensor:
        """They move to the prior for a sequence that is flat, or far shorter than in training."""
        logits = super()._posterior_logits(model, chunk)
        evidence = evidence_of(self.believed(*chunk.preprocessed), self.spread)
        trust = self.least_evidence.trust(evidence)
        if self.log_prior is None or (trust == 1).all():
            return logits
        return self.log_prior.lerp(logits.log_softmax(1), trust[:, None])

    def observed_share(self, raw: Tensor) -> Tensor:
        """A sequence with any value counts as whole, since NaN also pads the shorter ones."""
        return (~raw.isnan()).any(1).double()

    def patterns(self) -> Tensor:
        return self.atoms
