"""Choosing a classifier's preprocessing, size and decision rule, by cross-validation."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import torch
from torch import Tensor

from cdl_lightning.base.seeds import numpy_stream
from cdl_lightning.base.tensors import unit_rows
from cdl_lightning.coders import OMP
from cdl_lightning.data.edges import edge_features, has_edges
from cdl_lightning.data.labels import place_in_class
from cdl_lightning.data.preprocessing import Preprocessing, Preprocessor
from cdl_lightning.data.preprocessing.steps import Whiten
from cdl_lightning.data.rows import Masked, Rows
from cdl_lightning.dictionary import residuals
from cdl_lightning.dictionary.ksvd import ksvd_step
from cdl_lightning.model.calibration import brier_score

MOST_ATOMS_PER_CLASS = 128
# The choice is made on a sample, so that its cost does not grow with the data.
_ROWS, _CLASSES, _ELEMENTS = 2400, 40, 2**22
_SPARSITIES, _JOINT_SHARES = (1, 3, 10), (0.0, 0.5, 1.0)
_WHITENING, _SMALLER_SIZES = (None, 3.0, 0.3), (24, 6, 1)
_FINALISTS = 2
# Among choices whose Brier scores are this close, the smaller dictionary wins.
_TIE = 0.002

_DIRECTION = Preprocessing(unit=True)
_TABLE = Preprocessing(centre=True, scale="columns", constant=2.0, unit=True)


@dataclass(frozen=True)
class Choice:
    preprocessing: Preprocessing
    atoms_per_class: int = MOST_ATOMS_PER_CLASS
    sparsity: int = 1
    joint_share: float = 0.0


def choose_classifier(
    rows: Rows,
    image_shape: tuple[int, ...] | None,
    seed: int,
    preprocessing: Preprocessing | None = None,
    sparsity: int | None = None,
    watch: Callable[[list], Iterable] = iter,
) -> Choice:
    """The best choice by Brier score. A given ``preprocessing`` or ``sparsity`` is kept.

    First every preprocessing is tried with the classes' own rows as atoms, then the best ones
    with fewer, learned atoms. ``watch`` wraps the list of trials, to show progress.
    """
    trial = _Trial.on_sample(rows.labelled(), image_shape, seed, sparsity)
    if trial is None:
        return Choice(preprocessing or _TABLE, sparsity=sparsity or 1)
    scores: dict[Choice, float] = {}
    for family in watch([[preprocessing]] if preprocessing else trial.families()):
        scores |= trial.score(family, [MOST_ATOMS_PER_CLASS])
    ranked = dict.fromkeys(
        choice.preprocessing for choice in sorted(scores, key=scores.__getitem__)
    )
    # On narrow rows trials are cheap, and few atoms often beat many in another preprocessing.
    finalists = list(ranked)[: _FINALISTS * (3 if trial.raw.shape[1] < 40 else 1)]
    sizes = [size for size in _SMALLER_SIZES if (sparsity or 1) <= size < trial.largest_class / 2]
    for steps in watch(finalists if sizes else []):
        scores |= trial.score([steps], sizes)
    best = min(scores.values())
    close = [choice for choice, score in scores.items() if score <= best + _TIE]
    return min(close, key=lambda choice: (choice.atoms_per_class, scores[choice]))


class _Trial:
    def __init__(
        self,
        raw: Tensor,
        targets: Tensor,
        place: Tensor,
        shape: tuple[int, ...] | None,
        sparsity: int | None,
    ) -> None:
        self.raw, self.targets, self.sparsity = raw, targets, sparsity
        self.n_folds = 3 if len(raw) > 400 else 5
        self.folds = place % self.n_folds
        self.largest_class = int(targets.bincount().max())
        self.edges = edge_features(raw, shape) if has_edges(shape) else None

    @classmethod
    def on_sample(
        cls, rows: Rows, shape: tuple[int, ...] | None, seed: int, sparsity: int | None
    ) -> _Trial | None:
        """None if fewer than two classes have a row to spare."""
        rng = numpy_stream(seed, "selection")
        usable = rng.permutation(np.flatnonzero(np.bincount(rows.targets) > 1))[:_CLASSES]
        if len(usable) < 2:
            return None
        most = min(_ROWS, max(400, _ELEMENTS // rows.source.shape[1]))
        rows = rows[np.isin(rows.targets, usable)].sample(rng, most)
        rows = rows[rng.permutation(len(rows))]
        targets = np.unique(rows.targets, return_inverse=True)[1]
        place = place_in_class(targets, rng)[0]
        return cls(rows.raw(), torch.from_numpy(targets), torch.from_numpy(place), shape, sparsity)

    def families(self) -> list[list[Preprocessing]]:
        """Candidates that differ only in the strength of whitening share their statistics."""
        bases = [_TABLE, replace(_TABLE, scale="common"), _DIRECTION]
        whitening = _WHITENING[:1] if self.raw.isnan().any() else _WHITENING
        families = [[replace(base, whiten=rho) for rho in whitening] for base in bases]
        if self.edges is not None:  # Pixels have one unit, so these take the place of _TABLE.
            families[0] = [replace(_DIRECTION, edges=True, whiten=rho) for rho in _WHITENING]
        return families

    def score(self, family: list[Preprocessing], sizes: list[int]) -> dict[Choice, float]:
        raw = self.edges if family[0].edges and self.edges is not None else self.raw
        logits_of: dict[Choice, list[Tensor]] = {}
        tests = [self.folds == fold for fold in self.folds.unique()]
        for test in tests:
            plain = replace(family[-1], edges=False)
            fitted = plain.fit(raw[~test], self.targets[~test])
            for steps, size in product(family, sizes):
                x, mask = _with_whitening(fitted, steps.whiten)(raw)
                for sparsity, share, logits in self._judge(x.float(), mask, test, size):
                    logits_of.setdefault(Choice(steps, size, sparsity, share), []).append(logits)
        targets = torch.cat([self.targets[test] for test in tests]).numpy()
        return {c: brier_score(torch.cat(parts).numpy(), targets) for c, parts in logits_of.items()}

    def _judge(
        self, x: Tensor, mask: Tensor | None, test: Tensor, size: int
    ) -> Iterator[tuple[int, float, Tensor]]:
        """The logits_of on the ``test`` rows under each decision rule."""

        def part(which: Tensor) -> Masked:
            return x[which], None if mask is None else mask[which]

        # As many atoms as features would explain any row, whatever its class.
        options = [s for s in _SPARSITIES if s == 1 or s <= min(size, 0.6 * x.shape[1])]
        sparsities = [self.sparsity] if self.sparsity else options
        learner = OMP(sparsities[len(sparsities) // 2])
        classes = [part(~test & (self.targets == c)) for c in self.targets.unique()]
        own = [_class_atoms(*rows, size, learner) for rows in classes]
        atoms, groups = torch.cat(own), torch.repeat_interleave(torch.tensor([len(a) for a in own]))
        joint = residuals.joint_errors(x[test], atoms, groups, residuals.ridge_projector(atoms))
        for sparsity in sparsities:
            separate = residuals.separate_errors(*part(test), atoms, groups, OMP(sparsity))
            for share in _JOINT_SHARES if mask is None else _JOINT_SHARES[:1]:
                if share < 1 or sparsity == learner.sparsity:
                    yield sparsity, share, residuals.blend(separate, joint, share)


def _with_whitening(fitted: Preprocessor, ridge: float | None) -> Preprocessor:
    if ridge is None:
        return fitted.without(Whiten)
    steps = (replace(s, ridge=ridge) if isinstance(s, Whiten) else s for s in fitted.steps)
    return replace(fitted, steps=tuple(steps))


def _class_atoms(x: Tensor, mask: Tensor | None, size: int, coder: OMP) -> Tensor:
    atoms = unit_rows(x[:size])
    for _ in range(3 if len(x) > 2 * size else 0):
        atoms = ksvd_step(x, atoms, coder, mask).atoms
    return atoms
