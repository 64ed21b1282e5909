"""SimCDL: contrastive pretraining of a dictionary, as a LightningModule."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any, Literal

import torch
from lightning.pytorch.utilities.types import LRSchedulerConfigType, OptimizerLRSchedulerConfig
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from cdl_lightning.base import checks
from cdl_lightning.base.complex_numbers import refuse_complex
from cdl_lightning.base.seeds import numpy_stream, seeded
from cdl_lightning.coders import sparsity_of
from cdl_lightning.data.dataset import row_hashes
from cdl_lightning.data.rows import Rows
from cdl_lightning.dictionary.layer import DictionaryLayer
from cdl_lightning.model.encoder import codes_through
from cdl_lightning.model.model import Model
from cdl_lightning.training import checkpoints
from cdl_lightning.training.augmentations import Augment
from cdl_lightning.training.checkpoints import Checkpoint
from cdl_lightning.training.datamodule import fit_data_of
from cdl_lightning.training.fit_data import DataRequest
from cdl_lightning.training.module import Evaluation, PipelineModule
from cdl_lightning.training.negatives import Negatives
from cdl_lightning.training.objective import Objective
from cdl_lightning.training.plan import DictionaryPlan, Plan, begin_pretraining
from cdl_lightning.training.pretraining import (
    OptimizerChoice,
    Pretraining,
    Schedule,
    ScheduleChoice,
)
from cdl_lightning.training.runner import Stage, callbacks_of
from cdl_lightning.training.user_batches import loader_rows
from cdl_lightning.training.user_loaders import require_like_first_batches
from cdl_lightning.training.views import Pairs, Positives, ViewSampler


class SimCDL(PipelineModule):
    """Minimises ``contrastive * NT-Xent + reconstruction * relative squared error`` of the codes.

    Each step passes two views of every row through ``forward``, and gives the codes to ``nt_xent``.

    The relative squared error is the mean over the views of ``||x - z D||^2 / ||x||^2``.

    >>> from lightning.pytorch import Trainer
    >>> from sklearn.datasets import load_digits
    >>> import cdl_lightning as cdl
    >>> x = load_digits().data[:200]
    >>> module = cdl.SimCDL(cdl.DictionaryLayer(64, 16, cdl.OMP(sparsity=3)), temperature=0.5)
    >>> Trainer(max_epochs=1, barebones=True).fit(module, cdl.VectorDataModule(x))
    >>> module.model.encode(x[:5]).to_dense().shape
    torch.Size([5, 16])

    Args:
        layer: The dictionary. If its atoms are still random, they start from training rows.
        temperature: The temperature of NT-Xent.
        pretrain_sparsity: OMP's sparsity during pretraining only; by default the layer's.
        encoder: A network in front of the layer, trained with it. NT-Xent of its output is added.
            A ``torch.nn.Linear`` is saved whole; any other network must be passed in on loading.
        augment: The augmentations for a loader of your own; see ``VectorDataModule``.
        positives: The second view is of the same row ("views"), of a row of its class ("class"), or
            of a neighbour ("neighbours"). If the data are pairs, it is of the row's partner.
        pair_noise: In training, adds to each view up to this much of the difference within another
            pair, which is noise like that between rows of one kind.
        contrastive: The weight of NT-Xent.
        reconstruction: The weight of the reconstruction term.
        optimizer: "adam", "adamw", "sgd", or a function from the parameters to any optimiser.
        learning_rate: By default the optimiser's own, or else ``0.05 / sqrt(n_features)``.
        schedule: "cosine", "constant", or a function from the optimiser to any scheduler, which
            is stepped after each batch.
        start: "data" starts a layer's random atoms from training rows, and "random" keeps them.
        negatives: A ``MomentumQueue`` or a ``MemoryBank``, for negatives beyond the batch.
    """

    def __init__(
        self,
        layer: DictionaryLayer,
        temperature: float = Pretraining.temperature,
        *,
        pretrain_sparsity: int | None = None,
        encoder: nn.Module | None = None,
        augment: Augment | None = None,
        positives: Positives = Pretraining.positives,
        pair_noise: float = Pretraining.pair_noise,
        contrastive: float = Pretraining.contrastive,
        reconstruction: float = Pretraining.reconstruction,
        optimizer: OptimizerChoice = Pretraining.optimizer,
        learning_rate: float | None = None,
        schedule: ScheduleChoice = Pretraining.schedule,
        start: Literal["data", "random"] = Pretraining.start,
        negatives: Negatives | None = None,
    ) -> None:
        super().__init__()
        if layer is None:
            raise TypeError(
                "SimCDL needs a DictionaryLayer. The checkpoint of a run that has none, such as "
                "a table's classifier, opens with cdl.load"
            )
        # load_from_checkpoint passes plain descriptions of these three.
        self.encoder: nn.Module | None = checkpoints.build_part("encoder", encoder)
        self.layer: DictionaryLayer = checkpoints.build_part("layer", layer)
        refuse_complex("SimCDL", *self.layer.parameters())
        self.negatives: Negatives | None = checkpoints.build_part("negatives", negatives)
        self.augment = augment
        settings = Pretraining(
            temperature=temperature,
            pretrain_sparsity=pretrain_sparsity,
            positives=positives,
            pair_noise=pair_noise,
            contrastive=contrastive,
            reconstruction=reconstruction,
            optimizer=optimizer,
            learning_rate=learning_rate,
            schedule=schedule,
            start=start,
        ).for_layer(self.layer)
        # A checkpoint can hold no functions, such as a user's optimiser.
        self._functions = {name: v for name, v in vars(settings).items() if callable(v)}
        plain = {name: v for name, v in vars(settings).items() if not callable(v)}
        self.save_hyperparameters(plain, logger=False)  # The runner logs them, with the scores.

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """The dense codes of preprocessed samples. An override changes what pretraining learns.

        Args:
            x: (samples, n_features), or for an encoder the samples in their own shape.
            mask: True where an entry of ``x`` is observed; None if all are.
        """
        return codes_through(self.encoder, self.layer, x, mask)

    def training_step(self, batch: object, batch_idx: int) -> Tensor:
        assert self.fit_state is not None
        pairs = batch if isinstance(batch, Pairs) else self._draw_pairs(batch)
        objective = Objective(
            layer=self.layer,
            settings=self.settings,
            has_encoder=self.encoder is not None,
            negatives=self.negatives,
            ranks=self.fit_state.ranks,
        )
        loss = self._loss(objective, pairs, self.fit_state.data.views)
        self._log_training_loss(loss)
        return loss

    def configure_optimizers(self) -> OptimizerLRSchedulerConfig:
        # A fused step makes one pass over the atoms instead of ten, but cannot be clipped.
        is_fused = not self.trainer.gradient_clip_val
        optimizer = self.settings.build_optimizer(self.parameters(), is_fused)
        scheduler = self._scheduler(optimizer)
        config: LRSchedulerConfigType = {"scheduler": scheduler, "interval": "step"}
        if isinstance(scheduler, ReduceLROnPlateau):
            config["monitor"] = "train_loss"
        return {"optimizer": optimizer, "lr_scheduler": config}

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        super().optimizer_step(*args, **kwargs)
        self.layer.renormalise()

    @property
    def settings(self) -> Pretraining:
        """As ``hparams`` now has them. A subclass may keep others of its own there.

        :meta private:
        """
        names = {setting.name for setting in fields(Pretraining)} & self.hparams.keys()
        return Pretraining(**{name: self.hparams[name] for name in names}, **self._functions)

    def data_request(self) -> DataRequest:
        trainable = self.plan.trainable(self.layer, self.encoder)
        request = self.plan.data_request(trainable, self.settings, self.augment)
        if self._trainer is not None and 0 in (self.trainer.max_epochs, self.trainer.max_steps):
            return replace(request, pretrains=False)
        return request

    def logged_settings(self) -> Mapping[str, object]:
        settings = self.settings
        return vars(settings) | {
            "negatives": self.negatives,
            "pretrain_sparsity": sparsity_of(settings.coder(self.layer)) or 0,
            "learning_rate": settings.learning_rate or self.trainer.optimizers[0].defaults["lr"],
        }

    def setup(self, stage: str) -> None:
        """Begin the fit before any checkpoint is loaded, whose atoms must replace the start."""
        if stage == "fit":
            data = fit_data_of(self.trainer, self.data_request(), self.layer.n_atoms)
            checks.warn(data.notes)
            trainable = self.plan.trainable(self.layer, self.encoder)
            self.fit_state = begin_pretraining(self._plan_for_fit(), data, trainable, self.settings)

    def _plan_for_fit(self) -> Plan:
        """With no Recipe, the Trainer's stages show what the atoms are for."""
        if self.plan.task is not None or not callbacks_of(self.trainer, Stage):
            return self.plan
        return replace(self.plan, dictionary=DictionaryPlan(orthogonal_if_paired=False))

    def on_validation_end(self) -> None:
        loss = self.trainer.callback_metrics.get("val_loss")
        if self._is_fitting() and not self.trainer.sanity_checking and loss is not None:
            self.curves.setdefault("val_loss", []).append((self.global_step, loss.item()))

    def on_save_checkpoint(self, checkpoint: Checkpoint) -> None:
        arguments = dict(self.hparams)
        parts = {"layer": self.layer, "encoder": self.encoder, "negatives": self.negatives}
        for name, part in parts.items():
            if part is not None:
                arguments[name] = checkpoints.describe_part(part)
        checkpoint["hyper_parameters"] = arguments
        super().on_save_checkpoint(checkpoint)

    def on_load_checkpoint(self, checkpoint: Checkpoint) -> None:
        weight = checkpoint["state_dict"].get("layer.weight", torch.empty(0, 0))
        if weight.shape != self.layer.weight.shape:
            raise ValueError(
                f"the checkpoint has {len(weight)} atoms of {weight.shape[1]} features, but this "
                f"run has {self.layer.n_atoms} of {self.layer.n_features}: use the run's settings"
            )
        if self._trainer is None and weight.dtype == torch.float64:
            self.layer.double()
        if not self._is_fitting():
            self.restored = checkpoints.read_run(checkpoint, self.layer.coder, self.encoder)
            self.fit_state = None

    def _loss(self, objective: Objective, pairs: Pairs, views: ViewSampler) -> Tensor:
        """The objective of this module's own ``forward``."""
        if self.encoder is None:
            return objective(self, pairs)

        # An encoder gets samples in the shape in which they were given.
        shape = (-1, *views.schema.shape_of(pairs.views.shape[1]))
        samples = pairs._replace(
            views=pairs.views.reshape(shape).to(self.layer.weight.dtype),
            mask=None if pairs.mask is None else pairs.mask.reshape(shape),
        )
        # Its dropout depends only on the rank and the step, so that a resumed run repeats it.
        step = max(self.trainer.fit_loop.total_batch_idx, 0)
        rng = numpy_stream(views.options.seed, "encoder", self.global_rank, step)
        with seeded(int(rng.integers(2**62)), pairs.views.device):
            return objective(self, samples)

    def _draw_pairs(self, batch: object) -> Pairs:
        """The views of a batch from a user's loader, drawn as a VectorDataModule draws its own."""
        assert self.fit_state is not None
        data = self.fit_state.data
        rows = loader_rows(batch, data.preprocessor, data.dataset.classes, is_scored=False)
        require_like_first_batches(rows, data)
        step = self.trainer.fit_loop.total_batch_idx
        pairs = data.views.for_training(rows, self.layer.weight, self.global_rank, step)
        # A loader does not number its rows, so their values tell them apart.
        ids = torch.from_numpy(row_hashes(rows.source[rows.index]).view("int64"))
        return pairs._replace(ids=ids.to(pairs.ids.device))

    def _scheduler(self, optimizer: Optimizer) -> LRScheduler:
        settings = self.settings
        if callable(settings.schedule):
            return settings.schedule(optimizer)
        trainer = self.trainer
        first_rate = optimizer.param_groups[0]["lr"]

        def factor() -> float:
            decay = settings.rate_factor(trainer.global_step, trainer.estimated_stepping_batches)
            if not first_rate:
                return decay
            rate = self.hparams["learning_rate"] or first_rate  # A rate finder may change it.
            return decay * (rate / first_rate)

        return Schedule(optimizer, factor)

    def _unfitted_model(self) -> Model:
        has_trained = self._trainer is not None and self.trainer.global_step > 0
        if has_trained or self.encoder is not None:
            return super()._unfitted_model()
        return Model.of_layer(self.layer)

    def _log_training_loss(self, loss: Tensor) -> None:
        """Logging costs as much as a small step, so it happens when the loggers would write."""
        batch_number = self.trainer.fit_loop.total_batch_idx
        interval = max(self.trainer.log_every_n_steps, 1)  # type: ignore[attr-defined]
        is_monitored = any(config.monitor for config in self.trainer.lr_scheduler_configs)
        if batch_number == 0 or (batch_number + 1) % interval == 0 or is_monitored:
            self.log("train_loss", loss, prog_bar=True, batch_size=1)
            self.curves.setdefault("train_loss", []).append((self.global_step, loss.item()))

    def _log_loss(self, evaluation: Evaluation, rows: Rows, batch_number: int) -> None:
        """Positives and negatives come from within the batch."""
        has_pooling = self.plan.dictionary is not None and self.plan.dictionary.pooling is not None
        if evaluation.model.input_kind == "sequences" and not has_pooling:
            return  # A checkpoint holds the model of sequences, but not their pretraining's loss.
        pairs = evaluation.views.for_evaluation(rows, self.layer.weight, batch_number)
        objective = Objective(
            layer=self.layer, settings=self.settings, has_encoder=self.encoder is not None
        )
        loss = self._loss(objective, pairs, evaluation.views)
        name = f"{evaluation.prefix}_loss"
        self.log(name, loss, prog_bar=True, batch_size=len(rows), sync_dist=True)


class PooledSimCDL(SimCDL):
    """For a plan whose atoms are of parts of a sample, such as the windows of a sequence."""

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """One dense code for each sample, pooled over its parts."""
        assert self.plan.dictionary is not None and self.plan.dictionary.pooling is not None
        return self.plan.dictionary.pooling(self.layer.atoms, x, mask)
