"""Negatives from beyond the batch, for when batches must be small."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from cdl_lightning import checks
from cdl_lightning.layer import DictionaryLayer
from cdl_lightning.tensors import unit_rows
from cdl_lightning.training.loader import Batch

Gather = Callable[[Tensor], Tensor]


class Negatives(nn.Module, ABC):
    """A memory of earlier codes. What it keeps in ``state`` goes into checkpoints.

    Args:
        size: The most codes that it holds.
        momentum: The share of the past in its moving average.
    """

    def __init__(self, size: int, momentum: float) -> None:
        super().__init__()
        self.size, self.momentum = (
            checks.whole("size", size),
            checks.within("momentum", momentum, below=1),
        )
        self.state: dict[str, Tensor] = {}

    @torch.no_grad()
    def forward(
        self, layer: DictionaryLayer, batch: Batch, codes: Tensor, gather: Gather
    ) -> Tensor:
        """Unit codes to push away from; then the batch is remembered.

        ``codes`` are the unit codes of the batch's samples. ``gather`` joins the ranks' rows, so
        that every rank keeps the same memory.
        """
        self.state = {name: tensor.to(codes.device) for name, tensor in self.state.items()}
        kept_ids = self.state.get("ids", batch.ids[:0])
        kept = self.state.get("codes", codes[:0])
        # An earlier code of a sample in this batch would be a false negative.
        negatives = kept[~torch.isin(kept_ids, gather(batch.ids))]
        fresh_ids, fresh = self.remember(layer, batch, codes, gather)
        stays = ~torch.isin(kept_ids, fresh_ids)
        self.state["ids"] = torch.cat([kept_ids[stays], fresh_ids])[-self.size :]
        self.state["codes"] = torch.cat([kept[stays], fresh])[-self.size :]
        return negatives

    @abstractmethod
    def remember(
        self, layer: DictionaryLayer, batch: Batch, codes: Tensor, gather: Gather
    ) -> tuple[Tensor, Tensor]:
        """The ids of this step's samples, and the unit codes to keep for them."""

    def get_extra_state(self) -> Any:
        return dict(self.state)

    def set_extra_state(self, state: Any) -> None:
        self.state = dict(state)


class MomentumQueue(Negatives):
    """As in MoCo: the latest codes made by a moving average of the dictionary."""

    def __init__(self, size: int = 256, momentum: float = 0.9) -> None:
        super().__init__(size, momentum)

    def remember(
        self, layer: DictionaryLayer, batch: Batch, codes: Tensor, gather: Gather
    ) -> tuple[Tensor, Tensor]:
        atoms = layer.atoms
        self.state["atoms"] = atoms.lerp(self.state.get("atoms", atoms), self.momentum)
        average = copy.deepcopy(layer)
        average.set_atoms(self.state["atoms"])
        mask = None if batch.mask is None else batch.mask[: len(codes)]
        keys = unit_rows(average(batch.views[: len(codes)], mask).to(codes))
        return gather(batch.ids), gather(keys)


class MemoryBank(Negatives):
    """As in PIRL: one running code for each row, or for the ``size`` rows seen last."""

    def __init__(self, size: int = 4096, momentum: float = 0.5) -> None:
        super().__init__(size, momentum)

    def remember(
        self, layer: DictionaryLayer, batch: Batch, codes: Tensor, gather: Gather
    ) -> tuple[Tensor, Tensor]:
        ids, codes = gather(batch.ids), gather(codes)
        if "ids" in self.state:
            earlier = (ids[:, None] == self.state["ids"]).to(codes) @ self.state["codes"]
            codes = unit_rows(codes.lerp(earlier, self.momentum))
        return ids, codes
