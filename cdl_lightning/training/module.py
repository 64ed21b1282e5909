"""The LightningModule that carries a fit and its model, whether or not it pretrains anything."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import TypedDict

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule
from torch import Tensor, nn
from torchmetrics.classification import MulticlassAccuracy

from cdl_lightning.base.codes import Codes
from cdl_lightning.data.preprocessing import Preprocessor
from cdl_lightning.data.rows import Rows
from cdl_lightning.model.encoder import Encoder
from cdl_lightning.model.model import Model
from cdl_lightning.model.pair_scores import MOST_SCORED_PAIRS, Retrieval
from cdl_lightning.training import checkpoints
from cdl_lightning.training.checkpoints import Checkpoint, SavedRun
from cdl_lightning.training.curves import Curves
from cdl_lightning.training.datamodule import VectorDataModule, fit_data_of
from cdl_lightning.training.fit_data import DataRequest
from cdl_lightning.training.options import DataOptions
from cdl_lightning.training.plan import Plan, begin_fit
from cdl_lightning.training.runner import missing_callbacks
from cdl_lightning.training.stages import provisional_classifier
from cdl_lightning.training.state import FitState
from cdl_lightning.training.user_batches import loader_rows, unpack
from cdl_lightning.training.user_loaders import unpadded
from cdl_lightning.training.views import ViewSampler


class StepOutput(TypedDict):
    """What a step of validation or testing hands to the callbacks."""

    rows: Rows
    """This rank's share of the batch. Over all ranks, each row is in one share."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Evaluation:
    """What stays the same during one validation or test."""

    prefix: str
    """Of the metrics' names: "val" or "test"."""
    model: Model
    preprocessor: Preprocessor
    """The model's, up to any encoder."""
    views: ViewSampler
    classes: np.ndarray | None
    """Those that the module was trained with."""
    held_out_accuracy: float | None
    """Set if the rows are the held-out ones, and the model has since learned from them."""
    accuracies: dict[int, MulticlassAccuracy] = field(default_factory=dict)
    """By the loader's number."""
    pairs: list[Rows] = field(default_factory=list)
    """This rank's share of the first loader's pairs, up to as many as are scored."""


class PipelineModule(LightningModule):
    """Begins a fit from the Trainer's data, and validates, tests and predicts with its model.

    Attributes:
        plan: A Recipe replaces it.
        fit_state: That of the running or the last fit.
        restored: The run of a checkpoint that was loaded outside a fit.
    """

    def __init__(self) -> None:
        super().__init__()
        self.plan = Plan()
        self.fit_state: FitState | None = None
        self.restored: SavedRun | None = None
        self.evaluation: Evaluation | None = None

    @property
    def model(self) -> Model:
        """The model of the last fit, which is finished from ``on_fit_end`` on and never changes."""
        return self.trained_model()

    @property
    def curves(self) -> Curves:
        """Each logged curve of the fit, as (step, value) points."""
        if self.fit_state is not None:
            return self.fit_state.progress.curves
        return {} if self.restored is None else self.restored.curves

    def trained_model(self) -> Model:
        """``model`` as a method, which the DataModule's Protocol can test for without calling.

        :meta private:
        """
        if self.fit_state is not None:
            return self.fit_state.model
        if self.restored is not None:
            return self.restored.model
        return self._unfitted_model()

    def data_request(self) -> DataRequest:
        """The settings by which the DataModule is to prepare this module's rows.

        :meta private:
        """
        return self.plan.data_request()

    def logged_settings(self) -> Mapping[str, object]:
        """The module's own hyperparameters, for the loggers.

        :meta private:
        """
        return {}

    def configure_callbacks(self) -> list[Callback]:
        return missing_callbacks(self.trainer)

    def validation_step(self, batch: object, batch_idx: int, dataloader_idx: int = 0) -> StepOutput:
        return self._evaluate(batch, batch_idx, dataloader_idx)

    def test_step(self, batch: object, batch_idx: int, dataloader_idx: int = 0) -> StepOutput:
        return self._evaluate(batch, batch_idx, dataloader_idx)

    def predict_step(
        self, batch: object, batch_idx: int, dataloader_idx: int = 0
    ) -> np.ndarray | Tensor:
        """Labels or verdicts for a batch of raw rows; dense codes, if the model gives neither."""
        model = self.model
        raw = model.block_of(batch) if isinstance(batch, Rows) else unpack(batch).samples
        if model.head is not None:
            return model.predict(raw)
        codes: Codes = model.encode(raw)
        return codes.to_dense()

    def on_validation_start(self) -> None:
        if self._is_fitting() and self.fit_state is not None:
            self._begin_evaluation("val", provisional_classifier(self.fit_state))
        else:
            self._begin_evaluation("val", self.model)

    def on_test_start(self) -> None:
        self._begin_evaluation("test", self.model)

    def on_validation_epoch_end(self) -> None:
        self._log_partner_recall()

    def on_test_epoch_end(self) -> None:
        self._log_partner_recall()

    def teardown(self, stage: str) -> None:
        self.evaluation = None

    def on_save_checkpoint(self, checkpoint: Checkpoint) -> None:
        checkpoints.write_run(checkpoint, self)

    def _is_fitting(self) -> bool:
        return self._trainer is not None and self.trainer.state.fn == "fit"

    def _unfitted_model(self) -> Model:
        raise ValueError("this module was not fitted in this process: open it with cdl.load")

    def _begin_evaluation(self, prefix: str, model: Model) -> None:
        datamodule = self.trainer.datamodule  # type: ignore[attr-defined]
        is_ours = isinstance(datamodule, VectorDataModule)
        if self.fit_state is not None:
            views = self.fit_state.data.views
            classes = self.fit_state.dataset.classes
        else:
            request = self.data_request()
            options = request.completed(datamodule.options if is_ours else DataOptions())
            views = ViewSampler(options, model.schema, request.positives)
            classes = model.classes

        held_out_accuracy = None
        if is_ours and datamodule.gives_held_out and model.summary.get("refitted"):
            held_out_accuracy = (model.summary["held_out"] or {}).get("value")
        self.evaluation = Evaluation(
            prefix=prefix,
            model=model,
            preprocessor=model.preprocessor.without(Encoder),
            views=views,
            classes=classes,
            held_out_accuracy=held_out_accuracy,
        )

    def _evaluate(self, batch: object, batch_number: int, loader_number: int) -> StepOutput:
        """Log the loss and a classifier's accuracy."""
        evaluation = self.evaluation
        assert evaluation is not None
        ranks = checkpoints.ranks_of(self.trainer)
        if isinstance(batch, Rows):  # A VectorDataModule gives every rank all rows.
            rows = batch
            our_rows = rows[ranks.share(len(rows))]
            has_labels = len(rows.labelled()) > 0
        else:
            rows = loader_rows(batch, evaluation.preprocessor, evaluation.classes, is_scored=True)
            our_rows = rows
            has_labels = len(rows.labelled()) > 0
            if ranks.size > 1:
                our_rows = unpadded(rows, self.trainer, batch_number, loader_number)
                # Every rank must log the same names, even if only another's rows are labelled.
                has_labels = unpack(batch).labels is not None

        self._log_loss(evaluation, rows, batch_number)
        if rows.are_paired and loader_number == 0:
            n_wanted = MOST_SCORED_PAIRS // ranks.size - sum(map(len, evaluation.pairs))
            if n_wanted:
                evaluation.pairs.append(our_rows[:n_wanted])
        is_classifier = evaluation.model.classes is not None and evaluation.classes is not None
        if is_classifier and has_labels:
            self._log_accuracy(evaluation, our_rows.labelled(), loader_number)
        return {"rows": our_rows}

    def _log_loss(self, evaluation: Evaluation, rows: Rows, batch_number: int) -> None:
        """A module that pretrains has a loss to log."""

    def _log_partner_recall(self) -> None:
        """The partners are sought among those of all batches and all ranks."""
        evaluation = self.evaluation
        if evaluation is None or not evaluation.pairs or evaluation.model.dictionary is None:
            return
        ours = [(rows.raw().numpy(), rows.partners().raw().numpy()) for rows in evaluation.pairs]
        batches = chain.from_iterable(checkpoints.ranks_of(self.trainer).collect(ours))
        queries, partners = map(np.concatenate, zip(*batches, strict=True))
        is_found = Retrieval.between(queries, partners).is_found_by_codes(evaluation.model.encode)
        name = f"{evaluation.prefix}_recall_at_10"
        self.log(name, float(is_found.mean()), prog_bar=True, sync_dist=True)

    def _log_accuracy(self, evaluation: Evaluation, rows: Rows, loader_number: int) -> None:
        """Add these labelled rows to the loader's accuracy.

        A refitted model would score too well on its held-out rows, which it has since learned. For
        those, the accuracy that was measured before the refit is logged.
        """
        name = f"{evaluation.prefix}_accuracy"
        if evaluation.held_out_accuracy is not None:
            self.log(
                name, evaluation.held_out_accuracy, prog_bar=True, batch_size=1, sync_dist=True
            )
            return
        model = evaluation.model
        assert model.classes is not None
        if loader_number not in evaluation.accuracies:
            # One more class stands for the labels that the model does not know.
            n_classes = len(model.classes) + 1
            metric = MulticlassAccuracy(n_classes, average="micro", validate_args=False)
            evaluation.accuracies[loader_number] = metric.to(self.device)
        accuracy = evaluation.accuracies[loader_number]
        if len(rows):  # This rank's share may be empty.
            predicted = torch.from_numpy(model.predict_proba(model.block_of(rows)).argmax(1))
            targets = torch.from_numpy(rows.targets)
            accuracy.update(predicted.to(self.device), targets.to(self.device))
        self.log(name, accuracy, prog_bar=True, batch_size=len(rows), metric_attribute=name)


class StagesOnly(PipelineModule):
    """The module of a job that has no dictionary: its stages do all the work, in zero epochs."""

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self.plan = plan
        self.strict_loading = False  # Its checkpoints hold the model, and no weights that matter.
        # Lightning needs an optimiser, and DistributedDataParallel a parameter.
        self.placeholder = nn.Parameter(torch.zeros(()))

    def setup(self, stage: str) -> None:
        if stage == "fit":
            self.fit_state = begin_fit(self.plan, fit_data_of(self.trainer, self.data_request()))

    def training_step(self, batch: object, batch_idx: int) -> Tensor:
        return 0 * self.placeholder

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD([self.placeholder], lr=0)

    def on_save_checkpoint(self, checkpoint: Checkpoint) -> None:
        checkpoint["hyper_parameters"] = {"layer": None}  # SimCDL then says why it cannot load it.
        super().on_save_checkpoint(checkpoint)

    def on_load_checkpoint(self, checkpoint: Checkpoint) -> None:
        if not self._is_fitting():
            self.restored = checkpoints.read_run(checkpoint)
            self.fit_state = None
