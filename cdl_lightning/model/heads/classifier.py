"""Labels, from the residual that each class's atoms leave."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from cdl_lightning.dictionary import residuals
from cdl_lightning.model.atoms import Dictionary


@dataclass(frozen=True, eq=False)
class Classifier:
    groups: Tensor
    """Each atom's class."""
    classes: tuple[Any, ...]
    joint_share: float = 0.0
    """The weight of one ridge code over all atoms, against a sparse code for each class."""
    temperature: float = 0.2
    offsets: Tensor | None = None
    """Added to the logits after the temperature."""

    def class_logits(self, dictionary: Dictionary, x: Tensor, mask: Tensor | None) -> Tensor:
        """Before calibration."""
        atoms = dictionary.atoms
        separate = residuals.separate_errors(x, mask, atoms, self.groups, dictionary.coder)
        if not self.joint_share:
            return residuals.error_logits(separate)
        whole = dictionary.complete(x, mask)
        joint = residuals.joint_errors(whole, atoms, self.groups, dictionary.projector)
        return residuals.blend(separate, joint, self.joint_share)

    def probabilities(self, dictionary: Dictionary, x: Tensor, mask: Tensor | None) -> Tensor:
        logits = self.class_logits(dictionary, x, mask) / self.temperature
        return (logits if self.offsets is None else logits + self.offsets).softmax(1)
