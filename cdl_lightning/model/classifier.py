"""The sparse representation classifier."""

from dataclasses import dataclass

from torch import Tensor

from cdl_lightning.dictionary.residuals import error_logits
from cdl_lightning.model.body import ModelBody
from cdl_lightning.model.heads import ClassifyingHead


@dataclass(frozen=True, eq=False, kw_only=True)
class ResidualClassifier(ClassifyingHead):
    """Predicts the class whose atoms leave the smallest residual."""

    groups: Tensor
    """Each atom's class."""
    joint_share: float = 0.0
    """The weight of one ridge code over all atoms, against a sparse code for each class."""

    def class_logits(self, model: ModelBody, x: Tensor, mask: Tensor | None) -> Tensor:
        dictionary = model.require_dictionary()
        classes = dictionary.in_groups(self.groups)
        separate = error_logits(classes.separate_errors(x, mask, dictionary.coder))
        if not self.joint_share:
            return separate
        completed = dictionary.complete(x, mask)  # The ridge code has no masked form.
        joint = error_logits(classes.joint_errors(completed))
        return separate.lerp(joint, self.joint_share)

    def atom_groups(self) -> Tensor:
        return self.groups
