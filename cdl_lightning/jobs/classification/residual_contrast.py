"""The callback that trains the classes' atoms against each other."""

from lightning.pytorch import LightningModule, Trainer

from cdl_lightning.base import checks
from cdl_lightning.jobs.classification.contrast import contrast_residuals
from cdl_lightning.training.callbacks.atom_assignment import require_assignment
from cdl_lightning.training.runner import Stage
from cdl_lightning.training.state import FitState, Outcome


class ResidualContrast(Stage):
    """Trains the atoms so that a row's own class leaves a smaller residual than the others.

    Put it last, since K-SVD would undo it. The atoms are kept from the step at which the held-out
    rows had their best Brier score; afterwards ``kept_steps`` says which that was.

    Args:
        steps: Steps of Adam, on 256 noisy rows each.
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
