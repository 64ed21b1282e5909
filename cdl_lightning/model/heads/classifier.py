"""Labels, from how well each class's atoms explain a row."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cdl_lightning.data.rows import Masked
from cdl_lightning.dictionary import residuals
from cdl_lightning.dictionary.prototypes import Likeness, places_of
from cdl_lightning.model.atoms import Dictionary


@dataclass(frozen=True, eq=False)
class Classifier:
    """By the residual that each class's atoms leave."""

    groups: Tensor
    """Each atom's class."""
    classes: tuple[Any, ...]
    joint_share: float = 0.0
    """The weight of one ridge code over all atoms, against a sparse code for each class."""
    temperature: float = 0.2
    offsets: Tensor | None = None
    """Added to the logits after the temperature."""
    log_prior: Tensor | None = None
    trust: Tensor | None = None
    """Two rows: shares of a row that are known, and the answer's weight against the prior there."""
    importance: Tensor | None = None
    """Each input column's part in that share, if they are not all alike."""

    def class_logits(self, dictionary: Dictionary, x: Tensor, mask: Tensor | None) -> Tensor:
        """Before calibration."""
        atoms = dictionary.atoms
        separate = residuals.separate_errors(x, mask, atoms, self.groups, dictionary.coder)
        if not self.joint_share:
            return residuals.error_logits(separate)
        whole = dictionary.complete(x, mask)
        joint = residuals.joint_errors(whole, atoms, self.groups, dictionary.projector)
        return residuals.blend(separate, joint, self.joint_share)

    def known_share(self, raw: Tensor) -> Tensor:
        known = (~raw.isnan()).double()
        return known.mean(1) if self.importance is None else known @ self.importance

    def log_probabilities(self, dictionary: Dictionary, raw: Tensor, rows: Masked) -> Tensor:
        logits = self.class_logits(dictionary, *rows) / self.temperature
        logs = (logits if self.offsets is None else logits + self.offsets).log_softmax(1)
        if self.trust is None or self.log_prior is None:
            return logs
        trust = torch.from_numpy(np.interp(self.known_share(raw), *self.trust.numpy()))
        return self.log_prior.lerp(logs, trust[:, None]).log_softmax(1)


@dataclass(frozen=True, eq=False, kw_only=True)
class PrototypeClassifier(Classifier):
    """By the votes of the atoms that a row is like; see ``dictionary/prototypes.py``."""

    column_weights: Tensor
    ridge: Tensor
    votes: Tensor
    shares: Tensor
    """Of the classes, among the rows that the votes were fitted on."""

    @property
    def likeness(self) -> Likeness:
        return Likeness(self.column_weights, self.ridge)

    def class_logits(self, dictionary: Dictionary, x: Tensor, mask: Tensor | None) -> Tensor:
        places = places_of(dictionary.atoms, x[0, -1] if len(x) else 1)
        return self.likeness(x[:, :-1], places) @ self.votes + self.shares
