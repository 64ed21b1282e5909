"""The loss of one step of pretraining, from a batch's pairs of views."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from cdl_lightning.base.codes import Codes
from cdl_lightning.base.ranks import ALONE, Ranks
from cdl_lightning.base.tensors import unit_rows
from cdl_lightning.dictionary.layer import DictionaryLayer
from cdl_lightning.model.encoder import as_vectors
from cdl_lightning.training.losses import contrast, reconstruction_loss, sparse_contrast, unit_codes
from cdl_lightning.training.negatives import Negatives
from cdl_lightning.training.pairs import Pairs


@dataclass(frozen=True)
class Objective:
    """``SimCDL`` documents the fields."""

    layer: DictionaryLayer
    encoder: nn.Module | None
    temperature: float
    contrastive: float
    reconstruction: float

    def __call__(
        self,
        pairs: Pairs,
        shape: tuple[int, ...],
        ranks: Ranks = ALONE,
        memory: Negatives | None = None,
    ) -> Tensor:
        pairs, terms = self._encoded(pairs, shape), []
        with torch.autocast(pairs.views.device.type, enabled=False):
            codes = self.layer.sparse(pairs.views, pairs.mask)
            if self.contrastive:
                loss = self._nt_xent(codes, pairs, ranks, memory)
                if self.encoder is not None:
                    # Codes that share no atom have no gradient, so the output is contrasted too.
                    output = unit_rows(pairs.views.to(loss))
                    loss = loss + self._across_ranks(output, ranks)
                terms.append(self.contrastive * loss)
            if self.reconstruction:
                error = reconstruction_loss(pairs.views, pairs.mask, codes, self.layer.atoms)
                terms.append(self.reconstruction * error)
            return torch.stack(terms).sum()

    def _encoded(self, pairs: Pairs, shape: tuple[int, ...]) -> Pairs:
        if self.encoder is None:
            return pairs
        views = pairs.views if pairs.mask is None else pairs.views * pairs.mask
        output = self.encoder(views.reshape(-1, *shape).to(self.layer.weight.dtype))
        return Pairs(as_vectors(output, len(views), self.layer.n_features), None, pairs.ids)

    def _nt_xent(
        self, codes: Codes, pairs: Pairs, ranks: Ranks, memory: Negatives | None
    ) -> Tensor:
        codes = unit_codes(codes)
        if ranks.size == 1 and memory is None:
            return sparse_contrast(codes, self.temperature)
        own = codes.to_dense()
        loss = self._across_ranks(own, ranks)
        if memory is None:
            return loss
        return (loss + memory(self.layer, pairs, own, ranks.gather, self.temperature)) / 2

    def _across_ranks(self, own: Tensor, ranks: Ranks) -> Tensor:
        return contrast(own @ ranks.gather(own).T, self.temperature, first=ranks.index * len(own))
