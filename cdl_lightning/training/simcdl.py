"""SimCDL: contrastive pretraining of a dictionary, as a LightningModule."""

from typing import Any, Literal

import torch
from lightning.pytorch import Callback, LightningModule
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from cdl_lightning.base.seeds import numpy_stream, seeded
from cdl_lightning.data.rows import Rows
from cdl_lightning.dictionary.layer import DictionaryLayer
from cdl_lightning.model.encoder import as_vectors
from cdl_lightning.model.model import Model
from cdl_lightning.training import checkpoints, pretraining
from cdl_lightning.training.augmentations import Augment
from cdl_lightning.training.batches import DataOptions, Pairs, Positives, ViewSampler
from cdl_lightning.training.callbacks.runner import PipelineRunner, data_options, missing_callbacks
from cdl_lightning.training.checkpoints import known_classes, ranks_of
from cdl_lightning.training.losses import simcdl_loss
from cdl_lightning.training.negatives import Negatives
from cdl_lightning.training.own_parts import draw_pairs, unpack, unpadded
from cdl_lightning.training.pretraining import OptimizerChoice, Pretraining, ScheduleChoice
from cdl_lightning.training.stages import provisional_classifier
from cdl_lightning.training.state import Curves, FitState, Plan


class SimCDL(LightningModule):
    """Minimises ``contrastive * NT-Xent + reconstruction * relative squared error`` of the codes.

    Args:
        layer: The dictionary. If its atoms are still random, they start from training rows.
        temperature: The temperature of NT-Xent.
        pretrain_sparsity: OMP's sparsity during pretraining only; by default the layer's.
        encoder: A network in front of the layer, trained with it. NT-Xent of its output is added.
        augment: The augmentations for a loader of your own; see ``VectorDataModule``.
        positives: The second view is of the same row, of a row of its class, or of a neighbour.
        pair_noise: In training, adds to each view up to this much of the difference within another
            pair, which is noise like that between rows of one kind.
        contrastive: The weight of NT-Xent.
        reconstruction: The weight of the reconstruction term.
        optimizer: "adam", "adamw", "sgd", or a function from the parameters to any optimiser.
        learning_rate: By default the optimiser's own, or else ``0.05 / sqrt(n_features)``.
        schedule: "cosine", "constant", or a function from the optimiser to any scheduler, which
            is stepped after each batch.
        start: "random" keeps a layer's random atoms.
        negatives: A source of negatives beyond the batch.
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
        # load_from_checkpoint passes plain descriptions of these three.
        self.encoder = checkpoints.rebuilt("encoder", encoder)
        self.layer = checkpoints.rebuilt("layer", layer)
        self.negatives = checkpoints.rebuilt("negatives", negatives)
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
        self._functions = {name: v for name, v in vars(settings).items() if callable(v)}
        plain = {name: v for name, v in vars(settings).items() if not callable(v)}
        self.save_hyperparameters(plain, logger=False)  # The runner logs them, with the scores.
        self.plan = Plan()
        """A Recipe replaces it."""
        self.fit_state: Any = None
        self.restored: dict[str, Any] | None = None
        """Outside a fit, what the last checkpoint that was loaded says of its run."""

    def forward(self, x: Any, mask: Any = None) -> Tensor:
        """The dense codes of preprocessed rows."""
        if self.encoder is None:
            return self.layer(x, mask)
        return self.layer(self.encoder(x if mask is None else torch.where(mask, x, 0)))

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        settings, pairs = self.settings, self.views_of(batch)
        codes = self.layer.sparse(pairs.views, pairs.mask, settings.coder(self.layer))
        ranks = ranks_of(self.trainer)
        loss = simcdl_loss(codes, pairs, self.layer, settings, self.negatives, ranks)
        self._log_training_loss(loss)
        return loss

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Any:
        return self._evaluate("val", batch, batch_idx, dataloader_idx)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Any:
        return self._evaluate("test", batch, batch_idx, dataloader_idx)

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Any:
        """Labels or verdicts for a batch of raw rows; codes, if the model gives neither."""
        model = self.model
        raw = model.block_of(batch) if isinstance(batch, Rows) else unpack(batch)[0]
        return model.encode(raw).to_dense() if model.head is None else model.predict(raw)

    def configure_optimizers(self) -> Any:
        trainer, settings = self.trainer, self.settings
        # One pass over the atoms instead of ten. Lightning cannot clip a fused step under AMP.
        optimizer = settings.build_optimizer(self.parameters(), not trainer.gradient_clip_val)
        first_rate = optimizer.param_groups[0]["lr"]

        def factor() -> float:
            decay = settings.rate_factor(trainer.global_step, trainer.estimated_stepping_batches)
            rate = self.hparams["learning_rate"] or first_rate  # A rate finder may change it.
            return decay * (rate / first_rate if first_rate else 1)

        own = settings.schedule
        scheduler = own(optimizer) if callable(own) else pretraining.Schedule(optimizer, factor)
        config: dict[str, Any] = {"scheduler": scheduler, "interval": "step"}
        if isinstance(scheduler, ReduceLROnPlateau):
            config["monitor"] = "train_loss"
        return [optimizer], [config]

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        super().optimizer_step(*args, **kwargs)
        self.layer.renormalise()

    def views_of(self, batch: Any) -> Pairs:
        """Two views of each row, as they reach the layer.

        A VectorDataModule has drawn them already. An encoder's dropout is seeded by rank and step.
        """
        pairs = batch if isinstance(batch, Pairs) else draw_pairs(batch, self)
        if self.encoder is None:
            return pairs
        views = pairs.views if pairs.mask is None else pairs.views * pairs.mask
        sampler, position = self.view_sampler(), self.trainer.fit_loop.total_batch_idx
        rng = numpy_stream(sampler.options.seed, "encoder", self.global_rank, max(position, 0))
        samples = views.reshape(-1, *sampler.schema.shape_of(views.shape[1]))
        with seeded(int(rng.integers(2**62)), views.device):
            output = self.encoder(samples.to(self.layer.weight.dtype))
        output = as_vectors(output, len(views), self.layer.n_features)
        return pairs._replace(views=output, mask=None, is_embedded=True)

    @property
    def settings(self) -> Pretraining:
        return Pretraining(**self.hparams, **self._functions)

    @property
    def model(self) -> Model:
        """The model of the last fit, which is finished from ``on_fit_end`` on and never changes."""
        if model := checkpoints.trained_model(self):
            return model
        if self.encoder is not None or (self._trainer and self._trainer.global_step):
            raise ValueError("this module was not fitted in this process: open it with cdl.load")
        return checkpoints.model_of(self.layer)

    @property
    def curves(self) -> Curves:
        return self.fit_state.curves if self.fit_state else (self.restored or {}).get("curves", {})

    def view_sampler(self) -> ViewSampler:
        """That of the fit, or one like it for a module that was loaded."""
        if self.fit_state is not None:
            return self.fit_state.views
        options = self._data_options().filled(**vars(self.plan.data))
        return ViewSampler(options, self.model.schema, self.settings.positives, 0, None)

    def configure_callbacks(self) -> list[Callback]:
        return missing_callbacks(self.trainer)

    def setup(self, stage: str) -> None:
        """Begins the fit before a checkpoint is loaded, whose atoms must replace the start."""
        if stage == "fit":
            runner = next(c for c in self.trainer.callbacks if isinstance(c, PipelineRunner))  # type: ignore[attr-defined]
            options, near = self._data_options(), self.settings.positives == "neighbours"
            dataset, split = runner.read_data(self.trainer, self.layer.n_atoms, near)
            state = FitState(self.layer, dataset, options, self.plan, self.encoder, split)
            state.begin_pretraining(self.settings)
            if self.encoder is not None and self.settings.positives == "class":
                state.held_out_is_unseen = runner.holds_out
            self.fit_state = state

    def on_validation_start(self) -> None:
        is_fitting = self.trainer.state.fn == "fit"
        self._scored = provisional_classifier(self.fit_state) if is_fitting else self.model

    def on_test_start(self) -> None:
        self._scored = self.model

    def on_validation_end(self) -> None:
        loss = self.trainer.callback_metrics.get("val_loss")
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking and loss is not None:
            self.curves.setdefault("val_loss", []).append((self.global_step, loss.item()))

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        parts = {"layer": self.layer, "encoder": self.encoder, "negatives": self.negatives}
        described = {name: checkpoints.described(p) for name, p in parts.items() if p is not None}
        checkpoint["hyper_parameters"] = dict(self.hparams) | described
        checkpoints.write_run(checkpoint, self)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        weight = checkpoint["state_dict"]["layer.weight"]
        if weight.shape != self.layer.weight.shape:
            raise ValueError(
                f"the checkpoint has {len(weight)} atoms of {weight.shape[1]} features, but this "
                f"run has {self.layer.n_atoms} of {self.layer.n_features}: use the run's settings"
            )
        if self._trainer is None and weight.dtype == torch.float64:
            self.layer.double()
        if self._trainer is None or self.trainer.state.fn != "fit":
            self.restored = checkpoints.read_run(checkpoint, self.layer, self.encoder)
            self.fit_state = None

    def _data_options(self) -> DataOptions:
        options = data_options(self.trainer)
        if options.augment is not None and self.augment is not None:
            raise ValueError("give augment to SimCDL or to the VectorDataModule, not to both")
        return options.filled(augment=self.augment)

    def _log_training_loss(self, loss: Tensor) -> None:
        """Logging costs as much as a small step, so it happens when the loggers would write."""
        number = self.trainer.fit_loop.total_batch_idx
        every = max(self.trainer.log_every_n_steps, 1)  # type: ignore[attr-defined]
        is_monitored = any(config.monitor for config in self.trainer.lr_scheduler_configs)
        if number == 0 or (number + 1) % every == 0 or is_monitored:
            self.log("train_loss", loss, prog_bar=True, batch_size=1)
            self.curves.setdefault("train_loss", []).append((self.global_step, loss.item()))

    def _evaluate(self, prefix: str, batch: Any, number: int, loader: int) -> dict[str, Rows]:
        """Logs the loss and a classifier's accuracy. Callbacks get the batch's rows."""
        settings, pairs = self.settings, self.views_of(batch)
        codes = self.layer.sparse(pairs.views, pairs.mask, settings.coder(self.layer))
        loss = simcdl_loss(codes, pairs, self.layer, settings)
        rows, n_ranks = pairs.rows, self.trainer.world_size
        self.log(f"{prefix}_loss", loss, prog_bar=True, batch_size=len(rows), sync_dist=True)
        is_classifier = self._scored.classes is not None and known_classes(self) is not None
        if is_classifier and len(rows.labelled()):
            known = rows if n_ranks == 1 else unpadded(rows, self.trainer, number, loader)
            known, model = known.labelled(), self._scored
            right = model.predict_proba(model.block_of(known)).argmax(1) == known.targets
            accuracy = right.sum() / max(len(known), 1)
            is_held_out = getattr(self.trainer.datamodule, "gives_held_out", False)  # type: ignore[attr-defined]
            if is_held_out and model.summary.get("refitted"):
                accuracy = model.summary["held_out"]["value"]  # From before it learned these rows.
            size = len(known) * n_ranks  # Lightning rounds the ranks' mean batch size down.
            self.log(f"{prefix}_accuracy", accuracy, prog_bar=True, batch_size=size, sync_dist=True)
        return {"rows": rows}
