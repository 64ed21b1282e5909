"""The task "patterns": the shapes that repeat in a recording."""

from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING

from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.preprocessing import Preprocessing
from cdl_lightning.jobs.patterns.faults import FAULTS
from cdl_lightning.jobs.patterns.fitting import fit_patterns
from cdl_lightning.jobs.patterns.head import PatternHead
from cdl_lightning.jobs.patterns.inputs import TrainingSignals, windowing_of
from cdl_lightning.jobs.recipe import Job, Recipe
from cdl_lightning.model.model import Model
from cdl_lightning.training.options import DataOptions
from cdl_lightning.training.plan import Plan
from cdl_lightning.training.state import FitState, Outcome

if TYPE_CHECKING:
    from cdl_lightning.report.summary import Section

# A usual shape and an unusual one. Atoms that are not needed split a pattern, or fit noise.
DEFAULT_ATOMS = 2
PREPROCESSING = "a slow baseline is taken out, and each channel is scaled"


class PatternLearning(Job):
    title = "the task 'patterns'"
    accepts = frozenset({"n_atoms"})

    def plan(self, dataset: Dataset, options: DataOptions, recipe: Recipe, progress: bool) -> Plan:
        if options.batch_size is not None:
            raise ValueError(f"{self.title} does not use batch_size; leave it out")
        training = TrainingSignals.of(dataset)
        n_atoms = recipe.n_atoms or DEFAULT_ATOMS
        return Plan(
            data=pattern_data_options(options),
            dictionary=None,
            final_stage=partial(fit_pattern_head, training=training, n_atoms=n_atoms),
            method=f"{n_atoms:,} atom(s) of {training.atom_length:,} steps, at any shift",
            chosen={
                "n_atoms": n_atoms,
                "atom_length": training.atom_length,
                "preprocessing": PREPROCESSING,
                "training_rows": sum(recording.n_rows for recording in training.recordings),
            },
        )

    def report(self, model: Model, dataset: Dataset) -> Iterable["Section"]:
        from cdl_lightning.jobs.patterns.report import sections

        return sections(model.require(PatternHead), TrainingSignals.of(dataset))


def pattern_data_options(options: DataOptions) -> DataOptions:
    """By default nothing is held out, preprocessed or augmented."""
    defaults = DataOptions(val_fraction=0.0, preprocessing=Preprocessing(), augment=[])
    return options.with_defaults(defaults)


def fit_pattern_head(state: FitState, training: TrainingSignals, n_atoms: int) -> Outcome:
    fitted = fit_patterns(training.signals, n_atoms, training.atom_length, state.seed)
    windowing = windowing_of(training.recordings[0], training.atom_length)
    state.head = PatternHead.of(fitted.patterns, windowing)

    left_out = []
    if fitted.n_fault_steps:
        left_out.append(f"{fitted.n_fault_steps:,} step(s) hold {FAULTS}.")
    if fitted.has_bursts:
        left_out.append("Some loud stretches do not repeat, and were not learned from.")
    return explained_outcome(state.dataset, fitted.explained_share, left_out)


def explained_outcome(dataset: Dataset, explained_share: float, left_out: list[str]) -> Outcome:
    """What a fit reports. ``left_out`` has sentences on what it did not learn from."""
    result = f"The events explain {explained_share:.0%} of the variance about the baseline."
    result = " ".join([result, *left_out])
    notes = [*dataset.all_notes, *left_out]
    return Outcome(measured={"result": result, "explained_share": explained_share, "notes": notes})
