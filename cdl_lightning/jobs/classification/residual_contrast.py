"""The callback that trains the classes' atoms against each other."""

from lightning.pytorch import LightningModule, Trainer

from cdl_lightning.base import checks
from cdl_lightning.jobs.classification.contrast import contrast_residuals
from cdl_lightning.training.callbacks.atom_assignment import require_assignment
from cdl_lightning.training.runner import Stage
from cdl_lightning.training.state import FitState, Outcome


class ResidualContrast(Stage):
    """Trains the atoms so that a row's own class leaves a smaller residual than the others.

    With ``e[c]`` the squared residual of a noisy view on the atoms of class c, and y its class, it
    minimises ``cross_entropy(-e / T, y) + 0.03 e[y] / T``. The temperature T comes from the rows.

    It needs an ``AtomAssignment`` before it. Put it last, since K-SVD would undo it. The held-out
    rows score the atoms at the start and up to four times more, and those with the best Brier score
    are kept.

    >>> from lightning.pytorch import Trainer
    >>> from sklearn.datasets import load_digits
    >>> import cdl_lightning as cdl
    >>> module = cdl.SimCDL(cdl.DictionaryLayer(64, 12, cdl.OMP(sparsity=2)))
    >>> contrast = cdl.ResidualContrast(steps=4)
    >>> trainer = Trainer(max_epochs=0, callbacks=[cdl.AtomAssignment(), contrast], barebones=True)
    >>> trainer.fit(module, cdl.VectorDataModule(*load_digits(n_class=3, return_X_y=True)))
    >>> contrast.kept_steps <= 4
    True

    Args:
        steps: Steps of Adam, on 256 noisy rows each.

    Attributes:
        kept_steps: After a fit, the step whose atoms were kept. At 0 they are unchanged.
    """

    def __init__(self, steps: int = 300) -> None:
        self.steps = checks.whole("contrast_steps", steps, least=0)
        self.kept_steps = 0

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        require_assignment(trainer, self, "ResidualContrast")

    def run(self, state: FitState) -> Outcome:
        contrasted = contrast_residuals(state, self.steps)
        self.kept_steps = contrasted.kept_steps
        return contrasted
