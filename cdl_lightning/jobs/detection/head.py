"""Anomaly scores from the residuals of an ensemble, and their reasons in the columns' own units."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from numpy import ndarray
from torch import Tensor

from cdl_lightning.base.tensors import unit_rows
from cdl_lightning.coders import OMP, code_with
from cdl_lightning.data.rows import Masked
from cdl_lightning.data.schema import Block, Schema, in_words, rounded
from cdl_lightning.dictionary.groups import atoms_by_group, group_residuals
from cdl_lightning.jobs.detection.relations import Relations
from cdl_lightning.model.body import ModelBody
from cdl_lightning.model.heads import ExplainingScorer
from cdl_lightning.model.reasons import Explanation

# A column is at fault with this share of the score, or this part of the largest share.
_LEAST_SHARE, _LEAST_PART, _MOST_FAULTS = 0.05, 0.6, 3
_CACHED_NUMBERS = 2**18
# Relations are judged between values within this many spreads; the ensemble sees the others.
_ORDINARY = 4


class Fault(NamedTuple):
    column: str
    value: float | str
    expected: float | str
    """Given the columns that are not at fault."""
    share: float
    """Of the row's score."""

    def __str__(self) -> str:
        if self.value == self.expected:
            return f"{self.column} is usual by itself, but the row as a whole is not"
        if isinstance(self.value, str) or isinstance(self.expected, str):
            return f"{self.column} is {self.value}, expected {self.expected}"
        shown = rounded(self.value, abs(self.value - self.expected) / 10)
        shown = self.value if len(f"{self.value:.10g}") <= 7 or self.value % 1 == 0 else shown
        return f"{self.column} is {shown:.10g}, expected about {self.expected:.10g}"


def at_fault(shares: Tensor) -> Tensor:
    largest = shares.topk(min(_MOST_FAULTS, shares.shape[1])).values
    least = (_LEAST_PART * largest[:, :1]).clamp_min(_LEAST_SHARE).maximum(largest[:, -1:])
    return shares >= least.minimum(largest[:, :1])


@dataclass(frozen=True, eq=False, kw_only=True)
class Ensemble:
    """Small dictionaries, each of which codes a row by itself."""

    groups: Tensor
    """Each atom's member."""

    def member_scores(self, model: ModelBody, raw: Tensor, rows: Masked) -> Tensor:
        """(rows, members): the residual's norm, scaled up for any missing cells."""
        dictionary = model.require_dictionary()
        if dictionary.coder == OMP(1, backend=getattr(dictionary.coder, "backend", "auto")):
            norms = one_atom_residuals(*rows, dictionary.atoms[self._padded_members])
        else:
            norms = torch.stack([left.norm(dim=1) for left in self._residuals(model, rows)], 1)
        if rows[1] is None:
            return norms
        return norms * (raw.shape[1] / (~raw.isnan()).sum(1, keepdim=True).clamp_min(1)).sqrt()

    @cached_property
    def _padded_members(self) -> Tensor:
        """(places, members): each member's atoms, which a small member repeats."""
        members = atoms_by_group(self.groups)
        places = torch.arange(max(map(len, members)))
        return torch.stack([own[places % len(own)] for own in members], 1)

    def _residuals(self, model: ModelBody, rows: Masked) -> Iterator[Tensor]:
        return group_residuals(
            *rows, model.require_dictionary().atoms, self.groups, model.require_dictionary().coder
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class Detector(ExplainingScorer, Ensemble, Relations):
    """A row's score is its mean residual over an ensemble, or that of its worst broken relation."""

    relation_line: tuple[float, float] = (0.0, 0.0)
    """The intercept and the slope from the largest relative error to a score."""
    discounts: Tensor | None = None
    """Rows of (column, low, high, factor): large groups of rows, whose scores are lowered."""
    whole_numbers: tuple[int, ...] = ()
    """The columns that held no fractions."""
    keeps_unseen_levels = True

    def anomaly_score(self, model: ModelBody, x: Any, mask: Any = None) -> ndarray:
        blocks = model.chunks(x, mask)
        return torch.cat([self.scores(model, *block) for block in blocks]).numpy()

    def atom_groups(self) -> Tensor:
        return self.groups

    def feature_shares(self, model: ModelBody, x: Any, mask: Any = None) -> ndarray:
        shares = (self._shares(model, *block)[0] for block in model.chunks(x, mask))
        return torch.cat(list(shares)).numpy()

    def explain(self, model: ModelBody, x: Any, mask: Any = None) -> list[Explanation]:
        """For each row: the columns at fault, what they hold, and what the detector expected."""
        block, found = model.read(x), list[Explanation]()
        for raw, rows in model.chunks(block, mask):
            shares, is_broken = self._shares(model, raw, rows)
            shares *= ~raw.isnan()
            shares *= at_fault(shares)
            others = raw.masked_fill(shares > 0, torch.nan)
            expected = model.preprocessor.invert(self._expected(model, others, is_broken), others)
            top = shares.topk(min(_MOST_FAULTS, shares.shape[1]))
            parts = top.indices, raw.gather(1, top.indices), expected.gather(1, top.indices)
            for cells in zip(*(part.tolist() for part in (*parts, top.values)), strict=True):
                own = (cell for cell in zip(*cells, strict=True) if cell[3] > 0)
                faults = [self._fault(model.schema, block, len(found), cell) for cell in own]
                odd = [fault for fault in faults if fault.value != fault.expected]
                found.append(Explanation(odd or faults[:1]))
        return found

    def scores(self, model: ModelBody, raw: Tensor, rows: Masked) -> Tensor:
        """Nothing shows that a row with no values is normal, so it is just above the threshold."""
        scores = self.member_scores(model, raw, rows).mean(1)
        if self.centres is not None:
            scores = scores.maximum(self._relation_scores(model, rows).amax(1))
        least = scores.clamp_max(0.999 * self.threshold)  # A discount spares a flag, and no more.
        for column, low, high, factor in () if self.discounts is None else self.discounts.tolist():
            scores[(low <= raw[:, int(column)]) & (raw[:, int(column)] <= high)] *= factor
        return scores.maximum(least).masked_fill_(raw.isnan().all(1), 1.001 * self.threshold + 1e-9)

    def _relation_scores(self, model: ModelBody, rows: Masked) -> Tensor:
        sources, (intercept, slope) = model.preprocessor.sources, self.relation_line
        return intercept + slope * self.relative_errors(cells_of(rows, sources), sources).double()

    def _shares(self, model: ModelBody, raw: Tensor, rows: Masked) -> tuple[Tensor, Tensor]:
        """Each input column's share of the score; and where that is a broken relation's."""
        if not model.preprocessor.keeps_columns:
            raise ValueError("this model scores features of its own, not the input's columns")
        sources = model.preprocessor.sources
        parts = sum(
            left.norm(dim=1, keepdim=True) * unit_rows(left[:, : len(sources)]).square()
            for left in self._residuals(model, rows)
        )
        total = torch.full_like(raw, 1e-300)  # A perfect fit is shared evenly.
        total.index_add_(1, sources, torch.as_tensor(parts))
        is_broken = torch.zeros(len(raw), dtype=torch.bool)
        if self.centres is not None:
            score, worst = self._relation_scores(model, rows).max(1)
            is_broken = score > self.member_scores(model, raw, rows).mean(1)
            total[is_broken] = F.one_hot(worst[is_broken], raw.shape[1]).double()
        return total / total.sum(1, keepdim=True), is_broken

    def _expected(self, model: ModelBody, raw: Tensor, is_broken: Tensor) -> Tensor:
        """The preprocessed rows, with their gaps as the members or the relations predict them."""
        (x, mask), dictionary = model.preprocess(raw), model.require_dictionary()
        members = [dictionary.atoms[own] for own in atoms_by_group(self.groups)]
        made = (code_with(dictionary.coder, x, own, mask).decode(own) for own in members)
        expected = torch.as_tensor(sum(made)) / len(members)
        if is_broken.any():
            cells = cells_of((x, mask), model.preprocessor.sources)[is_broken]
            expected[is_broken, : cells.shape[1]] = cells.nan_to_num() - self.errors(cells)
        return expected

    def _fault(self, schema: Schema, block: Block, row: int, cell: tuple[Any, ...]) -> Fault:
        place, value, usual, share = cell
        gap = abs(value - usual)
        if schema.sources[place].kind != "category":
            usual = rounded(usual, min(gap, max(abs(usual), gap / 100)))
        usual = float(round(usual)) if place in self.whole_numbers else usual
        held = block.unseen.get((row, place)) or in_words(schema, place, value)
        return Fault(schema.title_of(place), held, in_words(schema, place, usual), share)


def cells_of(rows: Masked, sources: Tensor) -> Tensor:
    """Preprocessed rows without their constant, and with NaN where they are missing."""
    x = rows[0] if rows[1] is None else rows[0].masked_fill(~rows[1], torch.nan)
    return x[:, : len(sources)].clamp(-_ORDINARY, _ORDINARY)


def one_atom_residuals(x: Tensor, mask: Tensor | None, atoms: Tensor) -> Tensor:
    """(rows, members), for unit ``atoms`` of (places, members, features), by Pythagoras."""
    columns, norms = atoms.flatten(0, 1).T, x.new_empty(len(x), atoms.shape[1])
    step = max(64, _CACHED_NUMBERS // columns.shape[1])
    for own in (slice(start, start + step) for start in range(0, len(x), step)):
        explained = (x[own] @ columns).square_()
        if mask is not None:
            explained /= (mask[own].to(x) @ columns.square()).clamp_min_(1e-300)
        torch.amax(explained.unflatten(1, atoms.shape[:2]), 1, out=norms[own])
    return norms.neg_().add_(x.square().sum(1, keepdim=True)).clamp_min_(0).sqrt_()
