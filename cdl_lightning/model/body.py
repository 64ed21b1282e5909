"""The part of a model below its head: from a user's input to preprocessed rows and their codes."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self, TypeAlias

import numpy as np
import torch
from torch import Tensor

from cdl_lightning.base.checks import warn
from cdl_lightning.base.codes import Codes
from cdl_lightning.base.complex_numbers import in_double
from cdl_lightning.base.tensors import as_mask, as_tensor, chunk_rows, refuse_infinity, unit_rows
from cdl_lightning.coders import OMP, Coder, code_with
from cdl_lightning.data.caches import PicklesWithoutCaches
from cdl_lightning.data.preprocessing.preprocessor import Preprocessor, masked
from cdl_lightning.data.preprocessing.steps import Whiten
from cdl_lightning.data.ragged import mostly_padding
from cdl_lightning.data.rows import Masked, Rows
from cdl_lightning.data.schema import UNSEEN, Block, RowSource, Schema
from cdl_lightning.dictionary.layer import DictionaryLayer
from cdl_lightning.dictionary.residuals import GroupedAtoms
from cdl_lightning.model.encoder import Encoder
from cdl_lightning.reading import Layout, from_memory

UserInput: TypeAlias = object
"""Whatever a user may pass as samples, labels or a mask: an array, a tensor, a frame or a list."""


@dataclass(frozen=True, eq=False)
class Dictionary(PicklesWithoutCaches):
    """A layer's atoms and coder, frozen on the CPU."""

    weight: Tensor
    """The layer's parameter, to the last bit."""
    coder: Coder

    @classmethod
    def copy_of(cls, layer: DictionaryLayer) -> Self:
        coder = copy.deepcopy(layer.coder)
        if type(coder) is OMP and coder.backend == "triton":  # It could not run on the CPU.
            coder = replace(coder, backend="auto")
        return cls(layer.weight.detach().to("cpu", copy=True), coder)

    @cached_property
    def atoms(self) -> Tensor:
        """Unit rows in float64, or in complex128."""
        return unit_rows(in_double(self.weight))

    def in_groups(self, groups: Tensor) -> GroupedAtoms:
        """The atoms in a head's groups. They are kept, with all that is computed from them."""
        key = tuple(groups.tolist())
        if key not in self._grouped:
            self._grouped[key] = GroupedAtoms(self.atoms, groups)
        return self._grouped[key]

    @cached_property
    def _grouped(self) -> dict[tuple[int, ...], GroupedAtoms]:
        return {}

    def code(self, x: Tensor, mask: Tensor | None) -> Codes:
        return code_with(self.coder, x, self.atoms, mask)

    def complete(self, x: Tensor, mask: Tensor | None, atoms: Tensor | None = None) -> Tensor:
        """The rows, with their hidden entries filled in from the code of the observed ones."""
        if mask is None:
            return x
        if atoms is None:
            atoms = self.atoms
        estimate = code_with(self.coder, x, atoms, mask).decode(atoms)
        return torch.where(mask, x, estimate)


class Chunk(NamedTuple):
    """A few checked rows in float64."""

    raw: Tensor
    """In the input's units, with NaN where an entry is missing."""
    preprocessed: Masked


@dataclass(frozen=True, eq=False, repr=False)
class ModelBody(PicklesWithoutCaches):
    """What a head is given to read rows with. ``Model`` adds the head itself."""

    schema: Schema
    preprocessor: Preprocessor
    dictionary: Dictionary | None
    """None if the head holds prototypes or filters of its own, and codes no rows."""

    def require_dictionary(self) -> Dictionary:
        """:meta private:"""
        if self.dictionary is None:
            raise ValueError("this model has no dictionary")
        return self.dictionary

    def read(self, x: UserInput) -> Block:
        """An array or a frame as raw rows, whose columns are matched to those of training."""
        if isinstance(x, Block):
            return x
        block = from_memory(x, Layout(schema=self.schema))
        warn(block.notes)
        return block

    def block_of(self, rows: Rows) -> Block:
        """Rows that have been read already, in the form that ``read`` passes through.

        :meta private:
        """
        if ragged := mostly_padding(rows.source):
            return Block(ragged.selected(rows.index), self.schema)
        return Block(rows.raw().numpy(), self.schema)

    def chunks(self, x: UserInput, mask: UserInput = None) -> Iterator[Chunk]:
        """Read, check and preprocess ``x`` a few rows at a time, so that memory stays bounded.

        :meta private:
        """
        rows = self.read(x).rows
        observed = None if mask is None else _checked_mask(mask, rows.shape)
        if observed is not None and observed.ndim == 3 and self.schema.channels_first:
            observed = observed.mT
        for start, raw in self._raw_chunks(rows):
            if observed is not None:
                is_observed = observed[start : start + len(raw)].flatten(1)[:, : raw.shape[1]]
                raw = raw.masked_fill(~is_observed, torch.nan)
            refuse_infinity(raw, start)
            if not self._keeps_unseen_levels():
                self._hide_unseen_levels(raw)
            yield Chunk(raw, self.preprocess(raw))

    def _raw_chunks(self, rows: RowSource) -> Iterator[tuple[int, Tensor]]:
        """The number of each chunk's first row, and a copy of its values."""
        dtype = torch.complex128 if self.schema.is_complex else torch.float64
        if ragged := mostly_padding(rows):
            index = np.arange(len(rows))
            for positions, source in ragged.runs(index):
                yield positions.start, as_tensor(source[index[positions]], dtype)
            return
        step = chunk_rows(self._numbers_per_row(rows.shape[1]), least=256)
        for start in range(0, max(len(rows), 1), step):
            index = np.arange(start, min(start + step, len(rows)))
            yield start, as_tensor(rows[index], dtype)

    def preprocess(self, raw: Tensor) -> Masked:
        """:meta private:"""
        if self.dictionary is None or self.preprocessor.find(Encoder):
            return self.preprocessor(raw)
        return self.preprocessor(raw, self._complete_for_whitening)

    def _complete_for_whitening(self, x: Tensor, whitening: Whiten) -> Tensor:
        """Whitening needs whole rows, so their gaps are filled from the atoms, unwhitened."""
        observed_values, mask = masked(x)
        if mask is None:
            return x
        dictionary = self.require_dictionary()
        without_constant = dictionary.atoms[:, : x.shape[1]]
        unwhitened = unit_rows(whitening.invert(without_constant))
        return dictionary.complete(observed_values, mask, unwhitened)

    def _hide_unseen_levels(self, raw: Tensor) -> None:
        columns = list(self.schema.categories)
        if columns:
            levels = raw[:, columns]
            raw[:, columns] = levels.masked_fill(levels == UNSEEN, torch.nan)

    def _keeps_unseen_levels(self) -> bool:
        return False

    def _numbers_per_row(self, width: int) -> int:
        """About how many numbers an answer holds for each row while it is computed."""
        return width


def _checked_mask(mask: UserInput, shape: tuple[int, ...]) -> Tensor:
    observed = as_mask(mask).cpu()
    n_rows, width = shape
    if observed.shape[:1] != (n_rows,) or observed.numel() != n_rows * width:
        raise ValueError(f"mask has shape {tuple(observed.shape)}, but x has {shape}")
    return observed
