"""What a user can set in a recipe."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any, Literal

from cdl_lightning.base import checks
from cdl_lightning.coders import Coder
from cdl_lightning.dictionary.penalties import Penalty
from cdl_lightning.training.batches import Positives
from cdl_lightning.training.negatives import Negatives
from cdl_lightning.training.pretrainer import OptimizerName

USUAL_CONTAMINATION = 0.05
PRETRAINING = (
    "temperature",
    "positives",
    "pair_noise",
    "contrastive",
    "reconstruction",
    "optimizer",
    "learning_rate",
    "schedule",
    "negatives",
)


@dataclass
class Settings:
    """How to train for a task. Whatever is left as None is chosen from the training rows.

    Args:
        task: By default "classify" if there are labels, or else "features".
        n_atoms: The total, over all classes or members.
        sparsity: The atoms that OMP may use for a row.
        coder: Another coder than OMP.
        start: "data", "random", a basis such as "dct" or "dct+haar", or (in Python) atoms.
        fixed: Keep the start as it is: no pretraining, refinement or contrast.
        steps: Steps of pretraining.
        temperature: NT-Xent's.
        positives: The second view is of the same row, of a row of its class, or of a neighbour.
        contrastive: The weight of NT-Xent.
        reconstruction: The weight of the reconstruction term.
        optimizer: The optimiser of pretraining.
        learning_rate: Its rate.
        schedule: A cosine decay, or a constant rate.
        negatives: MomentumQueue or MemoryBank, for small batches.
        assignment: How atoms are given to classes.
        refine_iter: Passes of K-SVD.
        refine_method: AK-SVD or exact K-SVD.
        penalty: IDL, IDB or ITDB, to keep atoms apart during refinement.
        contamination: The share of rows that a detector flags: by default 0.05, and of a
            recording the steps that stand clear of the rest.
        novelty: Whether a detector's training rows are all normal.
        contrast_steps: Steps of a classifier's last, contrastive stage; 0 turns it off.
        pair_noise: How much of the difference within another pair is added to a view, at most.
    """

    task: str | None = None
    n_atoms: int | None = None
    sparsity: int | None = None
    coder: Coder | None = None
    start: Any = "data"
    fixed: bool = False
    steps: int | None = None
    temperature: float | None = None
    positives: Positives | None = None
    contrastive: float | None = None
    reconstruction: float | None = None
    optimizer: OptimizerName | None = None
    learning_rate: float | None = None
    schedule: Literal["cosine", "constant"] | None = None
    negatives: Negatives | None = None
    assignment: Literal["hungarian", "greedy"] = "hungarian"
    refine_iter: int | None = None
    refine_method: Literal["approximate", "exact"] = "approximate"
    penalty: Penalty | None = None
    contamination: float | None = None
    novelty: bool = False
    contrast_steps: int | None = None
    pair_noise: float | None = None

    def __post_init__(self) -> None:
        for name, least in (
            ("n_atoms", 1),
            ("sparsity", 1),
            ("steps", 0),
            ("refine_iter", 0),
            ("contrast_steps", 0),
        ):
            if getattr(self, name) is not None:
                setattr(self, name, checks.whole(name, getattr(self, name), least))
        if self.coder is not None and self.sparsity is not None:
            raise ValueError("give either sparsity or a coder, which has its own settings")
        checks.one_of("assignment", self.assignment, "hungarian", "greedy")
        checks.one_of("refine_method", self.refine_method, "approximate", "exact")
        if (
            self.contamination is not None
            and checks.positive("contamination", self.contamination) > 0.5
        ):
            raise ValueError(f"contamination must be at most 0.5, got {self.contamination!r}")

    def changed(self, *names: str) -> dict[str, Any]:
        """Those of these settings that differ from their defaults."""
        defaults = {field.name: field.default for field in fields(self)}
        values = {name: getattr(self, name) for name in names}
        if values.get("contamination") == USUAL_CONTAMINATION:  # As configs write it for any task.
            del values["contamination"]
        return {n: v for n, v in values.items() if getattr(v, "ndim", 0) or v != defaults[n]}

    @property
    def shapes_pretraining(self) -> bool:
        return bool(self.changed(*PRETRAINING))

    def starts_from(self, *names: str) -> bool:
        return isinstance(self.start, str) and self.start in names
