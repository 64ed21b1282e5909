"""What a job plans for a fit, and the beginning of a fit that follows such a plan."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from numpy.random import Generator
from torch import Tensor, nn

from cdl_lightning.base.complex_numbers import refuse_complex
from cdl_lightning.coders import sparsity_of
from cdl_lightning.data.rows import Rows
from cdl_lightning.dictionary.coding import default_sparsity
from cdl_lightning.dictionary.groups import as_one_group, data_start
from cdl_lightning.dictionary.layer import DictionaryLayer
from cdl_lightning.dictionary.orthogonal import orthogonal_start
from cdl_lightning.model.heads import ClassifyingHead
from cdl_lightning.training.augmentations import Augment
from cdl_lightning.training.evaluation import (
    evaluate_classifier,
    evaluate_contrast,
    evaluate_reconstruction,
)
from cdl_lightning.training.fit_data import DataRequest, FitData, PseudoLabels
from cdl_lightning.training.options import DataOptions
from cdl_lightning.training.pair_evaluation import evaluate_pairs
from cdl_lightning.training.pretraining import Pretraining
from cdl_lightning.training.state import FitState, Outcome, StageFunction, Trainable

_ROWS_FOR_ORTHOGONAL_START = 8000

Pooling = Callable[[Tensor, Tensor, Tensor | None], Tensor]
"""From the atoms, samples and their mask to one dense code for each sample, differentiably."""


def calibrate_and_score(state: FitState) -> Outcome:
    """The final stage of a plan that names no other. It goes by what the model has become."""
    if isinstance(state.head, ClassifyingHead):
        return evaluate_classifier(state)
    if state.task == "reconstruct":
        return evaluate_reconstruction(state)
    if state.rows.are_paired:
        return evaluate_pairs(state)
    return evaluate_contrast(state)


@dataclass(frozen=True, eq=False, kw_only=True)
class DictionaryPlan:
    """The job's choices for the dictionary. A Recipe's own settings override them."""

    n_atoms: int = 0
    sparsity: int = 1
    pretraining: Pretraining = field(default_factory=Pretraining)
    steps: int = 0
    """Of pretraining."""
    atoms: Tensor | None = None
    """The start, if the job makes its own."""
    encoder: nn.Module | None = None
    """A network in front of the layer, which is used only if there is pretraining."""
    pooling: Pooling | None = None
    """For atoms that are of parts of a sample: what pretraining uses in place of the layer."""
    blends_start: bool = True
    """Whether atoms that start from rows are blended with their neighbours, for privacy."""
    orthogonal_if_paired: bool = True
    """Whether atoms for pairs start orthogonal. As rows, they would be so alike that partners
    seldom chose the same ones; but rows are the better start for assignment and for K-SVD."""
    hides_rows: bool = False
    """Whether atoms are blended after K-SVD too. Atoms that belong to groups always are."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Plan:
    """How one model is to be fitted. The defaults are those of a run with no Recipe."""

    data: DataOptions = field(default_factory=DataOptions)
    dictionary: DictionaryPlan | None = field(default_factory=DictionaryPlan)
    """None for a model that has no use for one."""
    stages: tuple[StageFunction, ...] = ()
    """They run in this order after pretraining."""
    final_stage: StageFunction = calibrate_and_score
    """It follows any stages that the user adds, so it fits what depends on the final atoms: a
    head or its calibration. Its outcome has the held-out score."""
    pseudo_labels: PseudoLabels | None = None
    chosen: Mapping[str, object] = field(default_factory=dict)
    """For the model's summary."""
    notes: tuple[str, ...] = ()
    """Sentences for the user, which join those of the data."""
    method: str = ""
    """For the console: what a model with no dictionary of rows is, in a few words."""
    task: str | None = None
    """A Recipe fills in this and the next."""
    uses_labels: bool = True

    @property
    def steps(self) -> int:
        """Of pretraining."""
        return 0 if self.dictionary is None else self.dictionary.steps

    def data_request(
        self,
        trainable: Trainable | None = None,
        settings: Pretraining | None = None,
        augment: Augment | None = None,
    ) -> DataRequest:
        """What a module that follows this plan asks of its data."""
        request = DataRequest(
            defaults=self.data,
            uses_labels=self.uses_labels,
            pseudo_labels=self.pseudo_labels,
            notes=self.notes,
        )
        if trainable is None or settings is None:
            return request
        return replace(
            request,
            takes_pairs=True,
            wants_usual_preprocessing=trainable.encoder is None,
            augment=augment,
            positives=settings.positives,
            pair_noise=settings.pair_noise,
            like=trainable.layer.weight,
        )

    def trainable(self, layer: DictionaryLayer, encoder: nn.Module | None = None) -> Trainable:
        assert self.dictionary is not None
        return Trainable(
            layer=layer,
            encoder=encoder,
            has_given_start=not layer.is_random,
            codes_rows=self.dictionary.pooling is None,
            hides_rows=self.dictionary.hides_rows,
        )


def begin_fit(plan: Plan, data: FitData) -> FitState:
    """The state of a fit that has no dictionary."""
    assert plan.task is not None
    return FitState(data, trainable=None, task=plan.task, chosen=plan.chosen)


def begin_pretraining(
    plan: Plan, data: FitData, trainable: Trainable, settings: Pretraining
) -> FitState:
    """The state of a fit whose layer is ready for its first step.

    Atoms that are still random start from training rows.
    """
    assert plan.dictionary is not None
    layer = trainable.layer
    require_plain_layer(layer)
    if not data.dataset.schema.is_complex:
        refuse_complex("a dictionary that learns from real rows", layer.weight)
    width = data.preprocessor.n_outputs
    if trainable.codes_rows and trainable.encoder is None and width != layer.n_features:
        raise ValueError(
            f"the layer has n_features={layer.n_features}, but the preprocessed rows have "
            f"{width}: match them, or put an encoder between"
        )

    task = plan.task or "features"
    if task == "features" and not settings.contrastive:
        task = "reconstruct"
    network_learns_labels = trainable.encoder is not None and settings.positives == "class"
    gives_score = not (network_learns_labels and data.trains_on_held_out)
    state = FitState(data, trainable, task=task, chosen=plan.chosen, gives_score=gives_score)

    if layer.is_random and settings.start == "data":
        rows = state.rows.preprocessed(state.up_to_layer())
        layer.set_atoms(_start(plan.dictionary, layer, rows, state.rng("start")))
    return state


def _start(plan: DictionaryPlan, layer: DictionaryLayer, rows: Rows, rng: Generator) -> Tensor:
    atoms = layer.atoms.detach()
    if not (rows.are_paired and plan.orthogonal_if_paired):
        return data_start(atoms, as_one_group(atoms, rows), rng, plan.blends_start)
    x, _ = rows.distinct().sample(rng, _ROWS_FOR_ORTHOGONAL_START).load(atoms)
    sparsity = sparsity_of(layer.coder) or default_sparsity(layer.n_features, layer.n_atoms)
    return orthogonal_start(atoms, x, sparsity)


def require_plain_layer(layer: DictionaryLayer) -> None:
    for method in ("forward", "sparse", "encode"):
        if getattr(type(layer), method) is not getattr(DictionaryLayer, method):
            raise TypeError(
                f"{type(layer).__name__} overrides {method}, which the stages and the saved model "
                "could not follow: they work on atoms and a coder. Change the layer's input with "
                "SimCDL(layer, encoder=...), and its codes with a coder of your own"
            )
