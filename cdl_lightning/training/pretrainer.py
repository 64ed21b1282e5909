"""SimCDL without Lightning: its settings, the start of a fit, and the loss of a step."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Literal

import torch
from torch import Tensor, nn

from cdl_lightning.base import checks
from cdl_lightning.base.adam import cosine_decay
from cdl_lightning.base.ranks import ALONE, Ranks
from cdl_lightning.base.seeds import numpy_stream, seeded
from cdl_lightning.data.dataset import Dataset, row_hashes
from cdl_lightning.data.rows import Rows
from cdl_lightning.data.split import Split
from cdl_lightning.dictionary.layer import DictionaryLayer
from cdl_lightning.dictionary.starts import data_start
from cdl_lightning.training import hyperparameters
from cdl_lightning.training.augmentations import Augment
from cdl_lightning.training.batches import Positives, draw_pairs, partners_among
from cdl_lightning.training.losses import Objective
from cdl_lightning.training.negatives import Negatives
from cdl_lightning.training.options import DataOptions
from cdl_lightning.training.state import FitState, Goal
from cdl_lightning.training.user_loaders import batch_rows

OptimizerName = Literal["adam", "adamw", "sgd"]
_OPTIMIZERS: dict[str, Any] = {
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "sgd": torch.optim.SGD,
}


class Pretrainer(nn.Module):
    """Minimises ``contrastive * NT-Xent + reconstruction * relative squared error`` of the codes.

    Args:
        layer: The dictionary. If its atoms are still random, they start from training rows.
        temperature: NT-Xent's.
        encoder: A network in front of the layer, trained with it. NT-Xent of its output is added.
        augment: For data that bring none, such as a DataLoader; see ``VectorDataModule``.
        positives: The second view is of the same row, of a row of its class, or of a neighbour.
        pair_noise: In training, adds to each view up to this much of the difference within another
            pair: noise like that between rows of one kind.
        contrastive: The weight of NT-Xent.
        reconstruction: The weight of the reconstruction term.
        optimizer: A name, or a function of the parameters and ``lr``.
        learning_rate: By default ``0.05 / sqrt(n_features)``.
        schedule: A cosine decay over the run, or a constant rate.
        start: "random" keeps a layer's random atoms.
        negatives: A source of negatives beyond the batch.
        goal: Set by a recipe.
    """

    def __init__(
        self,
        layer: DictionaryLayer,
        temperature: float = 0.5,
        *,
        encoder: nn.Module | None = None,
        augment: Augment | None = None,
        positives: Positives = "views",
        pair_noise: float = 0.0,
        contrastive: float = 1.0,
        reconstruction: float = 0.0,
        optimizer: OptimizerName | Callable[..., torch.optim.Optimizer] = "adam",
        learning_rate: float | None = None,
        schedule: Literal["cosine", "constant"] = "cosine",
        start: Literal["data", "random"] = "data",
        negatives: Negatives | None = None,
        goal: Goal | None = None,
    ) -> None:
        super().__init__()
        # A checkpoint holds plain descriptions of the parts, not the objects.
        if isinstance(encoder, str):
            raise hyperparameters.missing_part("encoder", f"an encoder ({encoder})")
        if isinstance(negatives, dict):
            negatives = hyperparameters.build_negatives(**negatives)
        self.encoder = encoder
        self.layer = hyperparameters.build_layer(**layer) if isinstance(layer, dict) else layer
        self.negatives, self.optimizer, self.augment = negatives, optimizer, augment
        self.goal = goal or Goal()
        self.fit_state: Any = None
        if learning_rate is None:
            learning_rate = 0.05 / math.sqrt(self.layer.n_features)
        settings = {
            "layer": hyperparameters.describe_layer(self.layer),
            "temperature": checks.positive("temperature", temperature),
            "positives": checks.one_of("positives", positives, "views", "class", "neighbours"),
            "pair_noise": checks.within("pair_noise", pair_noise),
            "contrastive": checks.within("contrastive", contrastive),
            "reconstruction": checks.within("reconstruction", reconstruction),
            "learning_rate": checks.positive("learning_rate", learning_rate),
            "schedule": checks.one_of("schedule", schedule, "cosine", "constant"),
            "start": checks.one_of("start", start, "data", "random"),
        }
        if not contrastive and not reconstruction:
            raise ValueError("contrastive and reconstruction are both 0, so there is no loss")
        if not callable(optimizer):
            settings["optimizer"] = checks.one_of("optimizer", optimizer, *_OPTIMIZERS)
        if negatives is not None:
            settings["negatives"] = hyperparameters.describe_negatives(negatives)
        if encoder is not None:
            settings["encoder"] = type(encoder).__name__
        self._keep(settings)

    def _keep(self, settings: dict[str, Any]) -> None:
        self.hparams: Any = settings

    def forward(self, x: Any, mask: Any = None) -> Tensor:
        if self.encoder is None:
            return self.layer(x, mask)
        return self.layer(self.encoder(x if mask is None else torch.where(mask, x, 0)))

    def begin(self, dataset: Dataset, options: DataOptions, split: Split | None = None) -> FitState:
        """The state of a new fit, with the atoms started."""
        if self.hparams["positives"] == "class" and dataset.classes is None:
            raise ValueError("positives='class' needs labels")
        if not self.goal.uses_labels:
            dataset = dataset.without_labels()
            split = split and Split(dataset.rows, split.is_held_out)
        options = options.filled(augment=self.augment).filled(**self.goal.data_defaults)
        if options.preprocessing is None and self.encoder is None:
            options = options.filled(preprocessing=options.usual_preprocessing(dataset))
        split = split or options.split(dataset)
        if self.goal.guesses:
            if not self.goal.guesses.are_for(dataset):
                raise ValueError("this run was assembled for other rows: fit it on its run.data")
            split = split.relabelled(self.goal.guesses.for_validation)
        split = options.prepare(dataset, split)
        state = FitState(self.layer, self.encoder, dataset, options, split, self.goal)
        if self.layer.is_random and self.hparams["start"] == "data":
            rows = split.train.preprocessed(state.to_layer())
            self.layer.set_atoms(data_start(self.layer.atoms.detach(), rows, state.stream("start")))
        self.fit_state = state
        return state

    def training_loss(self, batch: Any, number: int, ranks: Ranks = ALONE) -> Tensor:
        """Of the run's batch ``number``: rows of the split, or a loader's own batch."""
        state, weight = self.fit_state, self.layer.weight
        options, schema, rows = state.options, state.dataset.schema, batch
        if not isinstance(batch, Rows):
            rows = batch_rows(batch, state.dataset.classes, schema)[0].preprocessed(
                state.preprocessor
            )
        if state.partners is None:
            kind, rng = self.hparams["positives"], state.stream("neighbours")
            state.partners = partners_among(state.split.train, kind, schema.image_shape, rng)
        shape, position = schema.shape_of(rows.n_features), (ranks.index, number)
        noise = self.hparams["pair_noise"]
        pairs = draw_pairs(
            rows, state.partners, options, shape, weight, *position, pair_noise=noise
        )
        if self.negatives is not None and rows is not batch:  # A loader does not number its rows.
            hashes = row_hashes(rows.raw().numpy()).view("int64")
            pairs = pairs._replace(ids=torch.from_numpy(hashes).to(weight.device))
        dropout = numpy_stream(options.seed, "encoder", *position).integers(2**62)
        with nullcontext() if self.encoder is None else seeded(int(dropout), weight.device):
            return self._objective(pairs, shape, ranks, self.negatives)

    @property
    def _objective(self) -> Objective:
        weights = (self.hparams[name] for name in ("temperature", "contrastive", "reconstruction"))
        return Objective(self.layer, self.encoder, *weights)

    def rate_factor(self, step: int, n_steps: float) -> float:
        return cosine_decay(step, n_steps) if self.hparams["schedule"] == "cosine" else 1

    def build_optimizer(self, fused: bool = True) -> torch.optim.Optimizer:
        parameters = [p for p in self.parameters() if p.requires_grad]
        if callable(self.optimizer):
            return self.optimizer(parameters, lr=self.hparams["learning_rate"])
        return _OPTIMIZERS[self.optimizer](parameters, self.hparams["learning_rate"], fused=fused)
