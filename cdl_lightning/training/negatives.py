"""Negatives from beyond the batch, for when batches must be small."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from cdl_lightning.base import checks
from cdl_lightning.base.tensors import unit_rows
from cdl_lightning.coders import Coder
from cdl_lightning.dictionary.layer import DictionaryLayer
from cdl_lightning.training.views import Pairs

Gather = Callable[[Tensor], Tensor]


class Negatives(nn.Module, ABC):
    """A memory of earlier codes. What it keeps in ``state`` goes into checkpoints.

    Args:
        size: The most codes that it holds.
        momentum: The share of the past in its moving average.
    """

    def __init__(self, size: int, momentum: float) -> None:
        super().__init__()
        self.size = checks.whole("size", size)
        self.momentum = checks.within("momentum", momentum, below=1)
        self.state: dict[str, Tensor] = {}

    def forward(
        self,
        layer: DictionaryLayer,
        batch: Pairs,
        codes: Tensor,
        gather: Gather,
        temperature: float,
        coder: Coder | None = None,
    ) -> Tensor:
        """The loss of telling each view's key from the remembered codes, which then grow.

        Keys and negatives are equally old. Against a fresh positive, the dictionary could lower
        the loss just by moving away from its past.

        Args:
            codes: The unit codes of the batch's 2K views.
            gather: Joins the ranks' rows, so that every rank keeps the same memory.
        """
        state = self.state = {name: tensor.to(codes.device) for name, tensor in self.state.items()}
        ids = gather(batch.ids)
        kept_ids, kept = state.get("ids", ids[:0]), state.get("codes", codes.detach()[:0])
        with torch.no_grad():
            keys, fresh = self.keys(layer, coder or layer.coder, batch, codes)
        stays = ~torch.isin(kept_ids, ids)  # A sample's own earlier code is no negative.
        negatives = kept[stays]
        state["ids"] = torch.cat([kept_ids[stays], ids])[-self.size :]
        state["codes"] = torch.cat([negatives, gather(fresh)])[-self.size :]
        cosines = torch.cat([(codes * keys).sum(1, keepdim=True), codes @ negatives.T], dim=1)
        return -(cosines / temperature).log_softmax(1)[:, 0].mean()

    @abstractmethod
    def keys(
        self, layer: DictionaryLayer, coder: Coder, batch: Pairs, codes: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Unit codes: a positive for each of the 2K views, and what to keep for the K samples."""

    def get_extra_state(self) -> Any:
        return dict(self.state)

    def set_extra_state(self, state: Any) -> None:
        self.state = dict(state)


class MomentumQueue(Negatives):
    """As in MoCo: the latest codes made by a moving average of the dictionary."""

    def __init__(self, size: int = 256, momentum: float = 0.99) -> None:
        super().__init__(size, momentum)

    def keys(
        self, layer: DictionaryLayer, coder: Coder, batch: Pairs, codes: Tensor
    ) -> tuple[Tensor, Tensor]:
        atoms = layer.atoms
        self.state["atoms"] = atoms.lerp(self.state.get("atoms", atoms), self.momentum)
        average = DictionaryLayer.from_atoms(self.state["atoms"], coder)
        slow = unit_rows(average(batch.views, batch.mask).to(codes))
        return slow.roll(len(batch.ids), 0), slow[: len(batch.ids)]


class MemoryBank(Negatives):
    """As in PIRL: one running code for each row, or for the ``size`` rows seen last."""

    def __init__(self, size: int = 4096, momentum: float = 0.5) -> None:
        super().__init__(size, momentum)

    def keys(
        self, layer: DictionaryLayer, coder: Coder, batch: Pairs, codes: Tensor
    ) -> tuple[Tensor, Tensor]:
        own, other = codes.detach().chunk(2)
        if "ids" not in self.state:
            return torch.cat([other, own]), own
        earlier = (batch.ids[:, None] == self.state["ids"]).to(codes) @ self.state["codes"]
        keys = torch.where(earlier.any(1, keepdim=True), earlier, torch.stack([other, own]))
        return keys.flatten(0, 1), unit_rows(own.lerp(earlier, self.momentum))
