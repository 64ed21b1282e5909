"""Training atoms so that a row's own class explains it better than the others do.

The loss is NT-Xent's softmax, over a row's classes: its own is the positive.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cdl_lightning.base.adam import Adam, cosine_decay
from cdl_lightning.base.ranks import ALONE, Ranks
from cdl_lightning.base.tensors import unit_rows
from cdl_lightning.coders import Coder
from cdl_lightning.data.rows import Rows
from cdl_lightning.data.statistics import shortened
from cdl_lightning.dictionary.assignment import atoms_by_group
from cdl_lightning.dictionary.class_codes import class_energies, stacked
from cdl_lightning.dictionary.prototypes import Likeness, labels_of

BATCH = 256
# The temperature is this share of the mean gap between a row's mean and least residual energy.
_SOFTNESS = 0.1
# The weight of the own class's energy, which keeps the atoms near their rows.
_PULL = 0.03
# The rows that judge the column weights in one step; and the pulls toward equal weights.
_WEIGHING_ROWS, _COLUMN_PULL, _SCALE_PULL = 400, 20.0, 0.3


def residual_contrast(energies: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """The sum over the rows of ``cross_entropy(-e / T, class) + 0.03 e[class] / T``."""
    logits = -energies / temperature
    own = logits.gather(1, targets[:, None]).sum()
    return F.cross_entropy(logits, targets, reduction="sum") - _PULL * own


def descend(
    parameters: list[Tensor],
    loss: Callable[[], Tensor],
    steps: int,
    rate: float,
    ranks: Ranks = ALONE,
) -> Iterator[float]:
    """Adam with cosine decay, in place. It yields each step's loss, summed over the ranks."""
    adam = Adam(parameter.requires_grad_() for parameter in parameters)
    for step in range(steps):
        with torch.enable_grad():
            value = loss()
        gradients = map(ranks.sum, torch.autograd.grad(value, parameters))
        adam.step(gradients, rate * cosine_decay(step, steps))
        yield float(ranks.sum(value.detach()))


class _Views:
    """Rows with plain noise, and with noise made of the ways in which rows of a class differ."""

    def __init__(self, rows: Rows, like: Tensor, rng: np.random.Generator, ranks: Ranks) -> None:
        self.rows, self.like, self.rng, self.share = rows, like, rng, ranks.share(BATCH)
        sample = rows.sample(rng, 4000)
        x, mask = sample.load(like)
        # Medians, so that a wild row sets no scale.
        self.longest = 3 * x.norm(dim=1).median().clamp_min(1e-12)
        x, targets = shortened(x), torch.from_numpy(sample.targets).to(x.device)
        centred = x - x.median(0).values
        varies = centred.any(0)
        self.noise = 0.6 * varies * centred.norm(dim=1).median() / varies.sum().clamp_min(1).sqrt()
        sums = x.new_zeros(int(targets.max()) + 1, x.shape[1]).index_add_(0, targets, x)
        within = x - sums[targets] / targets.bincount()[targets, None]
        self.within = 0.8 * (within if mask is None else within * mask)

    def __call__(self, strength: float = 1) -> tuple[Tensor, Tensor | None, Tensor]:
        """This rank's share of a batch: the views, their mask and their classes."""
        batch = self.rows[self.rng.integers(len(self.rows), size=BATCH)[self.share]]
        x, mask = batch.load(self.like)
        generator = torch.Generator().manual_seed(int(self.rng.integers(2**63)))
        noise = self.noise * torch.randn(BATCH, x.shape[1], generator=generator)[self.share].to(x)
        drawn = torch.randint(len(self.within), (2, BATCH), generator=generator)[:, self.share]
        x = x + strength * (noise + self.within[drawn[0]] - self.within[drawn[1]])
        x = x / (x.norm(dim=1, keepdim=True) / self.longest).clamp_min(1)
        return x if mask is None else x * mask, mask, torch.from_numpy(batch.targets).to(x.device)


def contrast_atoms(
    atoms: Tensor,
    groups: Tensor,
    coder: Coder,
    rows: Rows,
    steps: int,
    rng: np.random.Generator,
    ranks: Ranks = ALONE,
) -> Iterator[tuple[Tensor, float]]:
    """After each step on labelled ``rows``, yield the atoms and the loss."""
    owners, weight = atoms_by_group(groups), atoms.clone()
    draw, (x, mask) = _Views(rows, atoms, rng, ranks), rows.sample(rng, 2 * BATCH).load(atoms)
    energies = class_energies(x, mask, stacked(atoms, owners), coder)
    gaps = energies.mean(1) - energies.amin(1)
    temperature = max(_SOFTNESS * float(gaps.clamp_max(10 * gaps.median()).mean()), 1e-12)

    def loss() -> Tensor:
        views, seen, targets = draw()
        energies = class_energies(views, seen, stacked(unit_rows(weight), owners), coder)
        return residual_contrast(energies, targets, temperature) / BATCH

    for value in descend([weight], loss, steps, 0.03 / math.sqrt(atoms.shape[1]), ranks):
        yield weight.detach().copy_(unit_rows(weight.detach())), value


def contrast_columns(
    rows: Rows, n_classes: int, steps: int, rng: np.random.Generator
) -> Iterator[tuple[Likeness, float]]:
    """After each step, yield the likeness and the loss. Each row is judged by a sample's others."""
    rows = rows.distinct()
    # Rows that are nearly all of one class say less than their number suggests.
    impurity = 1 - np.square(np.bincount(rows.targets) / len(rows)).sum()
    worth = max(1.0, len(rows) * min(1.0, 8 * impurity))
    start = Likeness.plain(rows.sample(rng).load()[0][:, :-1].float())
    # A category's indicators have one weight in common, beside their own.
    sources = rows.preprocessor.sources
    shared = sources.bincount()[sources] > 1
    columns, logs = torch.zeros(2, len(sources)), torch.zeros(3)

    def likeness() -> Likeness:
        own = columns[0] + columns[1, sources] * shared
        weights = start.column_weights.float() * (own + logs[0]).exp()
        return Likeness(weights, start.ridge.float() * (2 * logs[1]).exp() + 1e-3)

    def loss() -> Tensor:
        sample = rows.sample(rng, _WEIGHING_ROWS)
        sample = sample[rng.permutation(len(sample))[: 2 * _WEIGHING_ROWS]]
        labels, shares = labels_of(sample.targets, n_classes)
        estimates = likeness().left_out(sample.load(columns)[0][:, :-1], labels)
        logits = (estimates + shares) * _sharpness(n_classes) * logs[2].exp()
        pull = _COLUMN_PULL * columns.square().sum() + _SCALE_PULL * logs[:2].square().sum()
        return F.cross_entropy(logits, torch.from_numpy(sample.targets)) + pull / worth

    for value in descend([columns, logs], loss, steps, 0.2):
        with torch.no_grad():
            reached = likeness()
        yield reached, value


def contrast_places(
    places: Tensor,
    likeness: Likeness,
    votes: Tensor,
    shares: Tensor,
    rows: Rows,
    steps: int,
    rng: np.random.Generator,
) -> Iterator[tuple[Tensor, float]]:
    """After each step with the votes held fixed, yield the atoms' places and the loss."""
    moved, votes = places.float().clone(), votes.float()
    draw = _Views(rows, moved, rng, ALONE)

    def loss() -> Tensor:
        views, _, targets = draw(0.2)
        estimates = likeness(views[:, :-1], moved) @ votes + shares
        return F.cross_entropy(estimates * _sharpness(len(shares)), targets)

    for value in descend([moved], loss, steps, 0.01):
        yield moved.detach(), value


def _sharpness(n_classes: int) -> float:
    """Turns estimates of one-hot labels into logits of about the right size."""
    return 2 + 1.5 * math.log(n_classes)
