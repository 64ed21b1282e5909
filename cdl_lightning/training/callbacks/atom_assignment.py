"""The callback that gives each class its atoms."""

from typing import Literal

from lightning.pytorch import LightningModule, Trainer

from cdl_lightning.base import checks
from cdl_lightning.training.runner import Stage, callbacks_of, require_fit_state
from cdl_lightning.training.stages import assign_to_classes, class_quotas
from cdl_lightning.training.state import FitState, Outcome


class AtomAssignment(Stage):
    """Gives each class an equal share of the atoms: those that its rows use most.

    With ``u[c, j]`` the share of the rows of class c whose code uses atom j, it maximises the sum
    of ``u[class of j, j]``. The model then predicts the class with the smallest residual.

    >>> from lightning.pytorch import Trainer
    >>> from sklearn.datasets import load_digits
    >>> import cdl_lightning as cdl
    >>> x, y = load_digits(n_class=3, return_X_y=True)
    >>> module = cdl.SimCDL(cdl.DictionaryLayer(64, 12, cdl.OMP(sparsity=2)))
    >>> assignment = cdl.AtomAssignment()
    >>> trainer = Trainer(max_epochs=1, callbacks=[assignment], barebones=True)
    >>> trainer.fit(module, cdl.VectorDataModule(x, y))
    >>> assignment.quotas.tolist(), module.model.predict_proba(x[:5]).shape
    ([4, 4, 4], (5, 3))

    Args:
        method: "hungarian" finds the maximum; "greedy" lets the classes choose in turn.
        joint_share: In the classifier's logits, the weight of one ridge code over all atoms, from 0
            to 1. The rest goes to a sparse code for each class.

    Attributes:
        usage: After a fit, how many rows of each class use each atom, (classes, atoms).
        quotas: After a fit, the number of atoms that each class has.
    """

    def __init__(
        self, method: Literal["hungarian", "greedy"] = "hungarian", joint_share: float = 0.0
    ) -> None:
        self.method = checks.one_of("method", method, "hungarian", "greedy")
        self.joint_share = checks.within("joint_share", joint_share, below=1 + 1e-9)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Refuse unusable labels before any training. A stream's classes are not all known yet."""
        state = require_fit_state(pl_module)
        if not state.dataset.is_stream or state.dataset.classes is None:
            class_quotas(state.layer.n_atoms, state.class_sizes(), self.method)

    def run(self, state: FitState) -> Outcome:
        assigned = assign_to_classes(state, self.method, self.joint_share)
        self.usage = assigned.usage.round().long()
        self.quotas = assigned.quotas
        return assigned


def require_assignment(trainer: Trainer, stage: Stage, name: str) -> None:
    """Raise an error that calls ``stage`` by ``name``, unless an AtomAssignment precedes it."""
    stages = callbacks_of(trainer, Stage)
    earlier_stages = stages[: stages.index(stage)]
    if not any(isinstance(earlier, AtomAssignment) for earlier in earlier_stages):
        raise ValueError(f"{name} compares classes: put AtomAssignment before it")
