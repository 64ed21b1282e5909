"""The atoms of a trained model, with their coder."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from cdl_lightning.base.codes import Codes
from cdl_lightning.base.tensors import unit_rows
from cdl_lightning.coders import Coder, code_with
from cdl_lightning.dictionary.groups import ridge_projector
from cdl_lightning.dictionary.layer import DictionaryLayer


@dataclass(frozen=True, eq=False)
class Dictionary:
    weight: Tensor
    """As the layer held it, to the last bit."""
    coder: Coder

    @classmethod
    def copy_of(cls, layer: DictionaryLayer) -> Dictionary:
        return cls(layer.weight.detach().to("cpu", copy=True), copy.deepcopy(layer.coder))

    @cached_property
    def atoms(self) -> Tensor:
        return unit_rows(self.weight.double())

    @cached_property
    def projector(self) -> Tensor:
        return ridge_projector(self.atoms)

    def code(self, x: Tensor, mask: Tensor | None) -> Codes:
        return code_with(self.coder, x, self.atoms, mask)

    def complete(self, x: Tensor, mask: Tensor | None, atoms: Tensor | None = None) -> Tensor:
        """Rows whose hidden entries are filled in from the code of the others."""
        if mask is None:
            return x
        atoms = self.atoms if atoms is None else atoms
        return torch.where(mask, x, code_with(self.coder, x, atoms, mask).decode(atoms))
