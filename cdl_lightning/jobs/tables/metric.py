"""Learning the kernel's column weights, and the prototypes' positions."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cdl_lightning.base.ranks import ALONE
from cdl_lightning.data.rows import Rows
from cdl_lightning.dictionary.contrast import NoisyBatches, descend
from cdl_lightning.jobs.tables.kernel import MaternKernel, centred_one_hot

# The rows that judge the column weights in one step; and the pulls toward equal weights.
_WEIGHING_ROWS, _COLUMN_PULL, _SCALE_PULL = 400, 20.0, 0.3


def contrast_columns(
    rows: Rows, n_classes: int, steps: int, rng: np.random.Generator
) -> Iterator[tuple[MaternKernel, float]]:
    """After each step, yield the kernel and the loss. Each row is judged by a sample's others."""
    rows = rows.distinct()
    # Rows that are nearly all of one class say less than their number suggests.
    impurity = 1 - np.square(np.bincount(rows.targets) / len(rows)).sum()
    worth = max(1.0, len(rows) * min(1.0, 8 * impurity))
    start = MaternKernel.plain(rows.sample(rng).load()[0][:, :-1].float())
    # A category's indicators have one weight in common, beside their own.
    sources = rows.preprocessor.sources
    shared = sources.bincount()[sources] > 1
    columns, logs = torch.zeros(2, len(sources)), torch.zeros(3)

    def kernel() -> MaternKernel:
        own = columns[0] + columns[1, sources] * shared
        weights = start.column_weights.float() * (own + logs[0]).exp()
        return MaternKernel(weights, start.ridge.float() * (2 * logs[1]).exp() + 1e-3)

    def loss() -> Tensor:
        sample = rows.sample(rng, _WEIGHING_ROWS)
        sample = sample[rng.permutation(len(sample))[: 2 * _WEIGHING_ROWS]]
        labels, intercept = centred_one_hot(sample.targets, n_classes)
        estimates = kernel().leave_one_out(sample.load(columns)[0][:, :-1], labels)
        logits = (estimates + intercept) * _sharpness(n_classes) * logs[2].exp()
        pull = _COLUMN_PULL * columns.square().sum() + _SCALE_PULL * logs[:2].square().sum()
        return F.cross_entropy(logits, torch.from_numpy(sample.targets)) + pull / worth

    for value in descend([columns, logs], loss, steps, 0.2):
        with torch.no_grad():
            reached = kernel()
        yield reached, value


def contrast_prototypes(
    prototypes: Tensor,
    kernel: MaternKernel,
    coefficients: Tensor,
    intercept: Tensor,
    rows: Rows,
    steps: int,
    rng: np.random.Generator,
) -> Iterator[tuple[Tensor, float]]:
    """After each step with the coefficients held fixed, yield the prototypes and the loss."""
    moved, coefficients = prototypes.float().clone(), coefficients.float()
    draw = NoisyBatches(rows, moved, rng, ALONE)

    def loss() -> Tensor:
        views, _, targets = draw(0.2)
        estimates = kernel(views[:, :-1], moved) @ coefficients + intercept
        return F.cross_entropy(estimates * _sharpness(len(intercept)), targets)

    for value in descend([moved], loss, steps, 0.01):
        yield moved.detach(), value


def _sharpness(n_classes: int) -> float:
    """Turns estimates of one-hot labels into logits of about the right size."""
    return 2 + 1.5 * math.log(n_classes)
