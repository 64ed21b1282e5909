"""The callback that refines the atoms with K-SVD."""

from typing import Literal

from lightning.pytorch import LightningModule, Trainer

from cdl_lightning.dictionary.minibatch import Refinement
from cdl_lightning.dictionary.penalties import ITDB, Penalty
from cdl_lightning.training.callbacks.atom_assignment import require_assignment
from cdl_lightning.training.runner import Stage
from cdl_lightning.training.stages import refine_atoms
from cdl_lightning.training.state import FitState, Outcome


class KSVDRefinement(Stage):
    """Lowers ``||X - Z D||`` by K-SVD: code the rows, then update one atom after another.

    After an ``AtomAssignment`` each class's atoms are refined on its own rows, and otherwise all
    atoms on all rows. A class's atom that ends as a copy of one row is blended with its neighbours,
    for privacy.

    >>> from lightning.pytorch import Trainer
    >>> from sklearn.datasets import load_digits
    >>> import cdl_lightning as cdl
    >>> module = cdl.SimCDL(cdl.DictionaryLayer(64, 12, cdl.OMP(sparsity=2)))
    >>> refinement = cdl.KSVDRefinement(n_iter=3)
    >>> trainer = Trainer(max_epochs=0, callbacks=[refinement], barebones=True)
    >>> trainer.fit(module, cdl.VectorDataModule(load_digits().data[:200]))
    >>> refinement.errors[-1] < refinement.errors[0]
    True

    Args:
        n_iter: Passes over the rows.
        method: "approximate" (AK-SVD) or "exact" K-SVD. On a GPU, "approximate" updates all
            atoms at once.
        batch_size: Update after every so many rows, which converges much faster on large sets.
            By default a pass is one batch, as long as that fits in about 64 MB.
        penalty: IDL, IDB, ITDB or your own, to keep atoms apart.
        trim: The share of worst-fitted rows that each update leaves out, as likely outliers.
        refit: Once the held-out rows have scored and calibrated the model, run this stage and all
            later ones again, on the training and the held-out rows.

    Attributes:
        errors: After a fit, the relative error at the start of each pass.
    """

    def __init__(
        self,
        n_iter: int = Refinement.n_iter,
        method: Literal["approximate", "exact"] = Refinement.method,
        batch_size: int | None = None,
        penalty: Penalty | None = None,
        trim: float = Refinement.trim,
        refit: bool = False,
    ) -> None:
        self.settings = Refinement(n_iter, method, batch_size, penalty, trim)
        self.refit = refit
        self.errors: list[float] = []

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if isinstance(self.settings.penalty, ITDB):
            require_assignment(trainer, self, "ITDB")

    def run(self, state: FitState) -> Outcome:
        refined = refine_atoms(state, self.settings, self.refit)
        self.errors = refined.errors
        if state.task == "features" and refined.errors:
            state.task = "reconstruct"  # K-SVD has traded the features for a low error.
        return refined
