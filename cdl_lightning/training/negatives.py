"""Negatives from beyond the batch, for when batches must be small.

A batch has two views of each of K samples. A view's "key" is the code that is its positive.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from cdl_lightning.base import checks
from cdl_lightning.base.tensors import unit_rows
from cdl_lightning.coders import Coder
from cdl_lightning.dictionary.layer import DictionaryLayer
from cdl_lightning.training.views import Pairs

Gather = Callable[[Tensor], Tensor]


class Keys(NamedTuple):
    """Dense unit codes, which carry no gradient."""

    positives: Tensor
    """The key of each of the 2K views."""
    to_remember: Tensor
    """The code that the memory is to hold for each of the K samples."""


class Negatives(nn.Module, ABC):
    """The base of the memories of earlier codes, which ``SimCDL`` takes as ``negatives``.

    With the unit code u of a view, its key k and the remembered codes n of other samples, the
    memory's loss is the mean of ``-log(exp(u . k / T) / (exp(u . k / T) + sum(exp(u . n / T))))``
    at the temperature T.

    Its ``state`` goes into checkpoints. From the first step on, that has the remembered "codes",
    oldest first, and the "ids" of their samples.

    >>> import cdl_lightning as cdl
    >>> from cdl_lightning.training.negatives import Negatives
    >>> isinstance(cdl.MomentumQueue(), Negatives)
    True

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
        """The cross-entropy of telling each view's key from the memory, which the batch then joins.

        Keys and negatives are equally old. Against a fresh positive, the dictionary could lower
        the loss just by moving away from its past.

        :meta private:

        Args:
            layer: The dictionary that is being trained.
            batch: The views as they reached the layer.
            codes: The unit codes of those 2K views.
            gather: Joins the ranks' rows, so that every rank keeps the same memory.
            temperature: It divides the cosines.
            coder: The coder of pretraining; by default the layer's.
        """
        self.state = {name: tensor.to(codes.device) for name, tensor in self.state.items()}
        batch_ids = gather(batch.ids)
        with torch.no_grad():
            positives, new_codes = self.keys(layer, coder or layer.coder, batch, codes)

        old_ids = self.state.get("ids", batch_ids[:0])
        old_codes = self.state.get("codes", codes.detach()[:0])
        is_negative = ~torch.isin(old_ids, batch_ids)  # A sample's own earlier code is not one.
        negatives = old_codes[is_negative]
        self.state["ids"] = torch.cat([old_ids[is_negative], batch_ids])[-self.size :]
        self.state["codes"] = torch.cat([negatives, gather(new_codes)])[-self.size :]

        positive_cosines = (codes * positives).sum(1, keepdim=True)
        cosines = torch.cat([positive_cosines, codes @ negatives.T], dim=1)
        return -(cosines / temperature).log_softmax(1)[:, 0].mean()

    @abstractmethod
    def keys(self, layer: DictionaryLayer, coder: Coder, batch: Pairs, codes: Tensor) -> Keys:
        """The batch's keys, and its new entries of the memory. ``forward`` has the arguments.

        :meta private:
        """

    def get_extra_state(self) -> dict[str, Tensor]:
        return dict(self.state)

    def set_extra_state(self, state: dict[str, Tensor]) -> None:
        self.state = dict(state)


class MomentumQueue(Negatives):
    """As in MoCo: the latest codes, made by a moving average of the dictionary.

    Each step sets ``average = momentum * average + (1 - momentum) * atoms``. A view's key is the
    other view's code on the average atoms.

    >>> import torch
    >>> from lightning.pytorch import Trainer
    >>> import cdl_lightning as cdl
    >>> module = cdl.SimCDL(cdl.DictionaryLayer(8, 16), negatives=cdl.MomentumQueue(size=24))
    >>> data = cdl.VectorDataModule(torch.randn(100, 8), batch_size=16)
    >>> Trainer(max_steps=3, barebones=True).fit(module, data)
    >>> module.negatives.state["codes"].shape
    torch.Size([24, 16])

    Args:
        size: The most codes that it holds.
        momentum: The share of the past in the average of the atoms, at each step.
    """

    def __init__(self, size: int = 256, momentum: float = 0.99) -> None:
        super().__init__(size, momentum)

    def keys(self, layer: DictionaryLayer, coder: Coder, batch: Pairs, codes: Tensor) -> Keys:
        """Update the average atoms. A view's key is the other view's code on those.

        :meta private:
        """
        atoms = layer.atoms
        previous_average = self.state.get("atoms", atoms)
        self.state["atoms"] = atoms.lerp(previous_average, self.momentum)

        average_layer = DictionaryLayer.from_atoms(self.state["atoms"], coder)
        average_codes = unit_rows(average_layer(batch.views, batch.mask).to(codes))
        n_samples = len(batch.ids)
        return Keys(
            positives=average_codes.roll(n_samples, 0), to_remember=average_codes[:n_samples]
        )


class MemoryBank(Negatives):
    """As in PIRL: a moving average of each sample's codes.

    When a sample is seen, its entry becomes ``momentum * entry + (1 - momentum) * code``, at unit
    length. A view's key is its sample's entry, or if there is none yet, the other view's code.

    >>> import torch
    >>> from lightning.pytorch import Trainer
    >>> import cdl_lightning as cdl
    >>> module = cdl.SimCDL(cdl.DictionaryLayer(8, 16), negatives=cdl.MemoryBank(size=100))
    >>> data = cdl.VectorDataModule(torch.randn(100, 8), batch_size=16)
    >>> Trainer(max_steps=3, barebones=True).fit(module, data)
    >>> module.negatives.state["codes"].shape
    torch.Size([48, 16])

    Args:
        size: The most samples that it remembers, which are those seen last.
        momentum: The share of the past in a sample's average, each time that it is seen.
    """

    def __init__(self, size: int = 4096, momentum: float = 0.5) -> None:
        super().__init__(size, momentum)

    def keys(self, layer: DictionaryLayer, coder: Coder, batch: Pairs, codes: Tensor) -> Keys:
        """A view's key is its sample's remembered code, or if there is none, the other view's.

        :meta private:
        """
        first_codes, second_codes = codes.detach().chunk(2)
        if "ids" not in self.state:
            return Keys(positives=torch.cat([second_codes, first_codes]), to_remember=first_codes)

        is_same_sample = batch.ids[:, None] == self.state["ids"]
        remembered = is_same_sample.to(codes) @ self.state["codes"]  # It is 0 for a new sample.
        is_remembered = remembered.any(1, keepdim=True)
        other_views = torch.stack([second_codes, first_codes])
        return Keys(
            positives=torch.where(is_remembered, remembered, other_views).flatten(0, 1),
            to_remember=unit_rows(first_codes.lerp(remembered, self.momentum)),
        )
