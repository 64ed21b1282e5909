"""The stage that trains the classes' atoms against each other."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from cdl_lightning.base.adam import descend
from cdl_lightning.base.ranks import Ranks
from cdl_lightning.base.tensors import class_means, unit_rows
from cdl_lightning.coders import Coder, code_with
from cdl_lightning.data.rows import Rows
from cdl_lightning.data.statistics import shortened
from cdl_lightning.dictionary.groups import atoms_by_group
from cdl_lightning.model.classifier import ResidualClassifier
from cdl_lightning.training.evaluation import best_on_validation
from cdl_lightning.training.state import FitState, Outcome

_VALIDATIONS = 4


@dataclass(frozen=True, eq=False, kw_only=True)
class Contrasted(Outcome):
    kept_steps: int
    """The step whose atoms were kept."""


class _Candidate(NamedTuple):
    """The classifier at one step, and its Brier score on the held-out rows."""

    step: int
    atoms: Tensor
    head: ResidualClassifier
    brier_score: float


def contrast_residuals(state: FitState, steps: int) -> Contrasted:
    """Keep the atoms of the step with the best held-out Brier score, which may be step 0."""
    head = state.head
    assert isinstance(head, ResidualClassifier)
    kept_steps = 0
    if steps:
        kept_steps, atoms, head, _ = _best_candidate(state, head, steps)
        state.layer.set_atoms(atoms)
        state.head = head
    return Contrasted(
        kept_steps=kept_steps,
        chosen={"contrast_steps": kept_steps, "joint_share": head.joint_share},
        refit=partial(_contrast_again, steps=steps, kept_steps=kept_steps),
    )


def _best_candidate(state: FitState, head: ResidualClassifier, steps: int) -> _Candidate:
    scores, _ = best_on_validation(state, [head], step=0)
    best = _Candidate(0, state.atoms(), head, scores.mean())
    # The loss trains each class's own code, which changes what the joint one adds.
    joint_shares = dict.fromkeys([head.joint_share, 0.0, 0.5])
    heads = [replace(head, joint_share=share) for share in joint_shares]
    interval = math.ceil(steps / _VALIDATIONS)
    for step, atoms in enumerate(_train(state, head, steps), 1):
        if step % interval and step < steps:
            continue
        state.layer.set_atoms(atoms)
        scores, winner = best_on_validation(state, heads, step)
        if scores.mean() <= best.brier_score:
            best = _Candidate(step, state.atoms(), winner, scores.mean())
        elif best.step == 0 and 2 * step >= steps:  # K-SVD's atoms still lead at half way.
            break
    return best


def _contrast_again(state: FitState, steps: int, kept_steps: int) -> None:
    """The same schedule of rates, cut off where the held-out rows were served best."""
    assert isinstance(state.head, ResidualClassifier)
    for atoms in islice(_train(state, state.head, steps), kept_steps):
        state.layer.set_atoms(atoms)


BATCH = 256
# The temperature is this share of the mean gap between a row's mean and least residual energy.
_SOFTNESS = 0.1
# The weight of the own class's energy, which keeps the atoms near their rows.
_PULL = 0.03


def residual_contrast(energies: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """The sum over the rows of ``cross_entropy(-e / T, class) + 0.03 e[class] / T``."""
    logits = -energies / temperature
    own = logits.gather(1, targets[:, None]).sum()
    return F.cross_entropy(logits, targets, reduction="sum") - _PULL * own


class NoisyBatches:
    """Rows with plain noise, and with noise made of the ways in which rows of a class differ."""

    def __init__(self, rows: Rows, like: Tensor, rng: np.random.Generator, ranks: Ranks) -> None:
        self.rows, self.like, self.rng, self.share = rows, like, rng, ranks.share(BATCH)
        self.chances = None if rows.all_weights is None else rows.weights / rows.weights.sum()
        sample = rows.thinned(rng).sample(rng, 4000)
        x, mask = sample.load(like)
        # Medians, so that a wild row sets no scale.
        self.longest = 3 * x.norm(dim=1).median().clamp_min(1e-12)
        x, targets = shortened(x), torch.from_numpy(sample.targets).to(x.device)
        centred = x - x.median(0).values
        varies = centred.any(0)
        self.noise = 0.6 * varies * centred.norm(dim=1).median() / varies.sum().clamp_min(1).sqrt()
        within = x - class_means(x, targets)[targets]
        self.within = 0.8 * (within if mask is None else within * mask)

    def __call__(self) -> tuple[Tensor, Tensor | None, Tensor]:
        """This rank's share of a batch: the views, their mask and their classes."""
        batch = self.rows[self.rng.choice(len(self.rows), BATCH, p=self.chances)[self.share]]
        x, mask = batch.load(self.like)
        generator = torch.Generator().manual_seed(int(self.rng.integers(2**63)))
        noise = self.noise * torch.randn(BATCH, x.shape[1], generator=generator)[self.share].to(x)
        drawn = torch.randint(len(self.within), (2, BATCH), generator=generator)[:, self.share]
        x = x + (noise + self.within[drawn[0]] - self.within[drawn[1]])
        x = x / (x.norm(dim=1, keepdim=True) / self.longest).clamp_min(1)
        return x if mask is None else x * mask, mask, torch.from_numpy(batch.targets).to(x.device)


def _train(state: FitState, head: ResidualClassifier, steps: int) -> Iterator[Tensor]:
    """Yields the atoms after each step on the labelled rows."""
    atoms, coder, ranks = state.atoms(), state.layer.coder, state.ranks
    rows, rng = state.rows.labelled(), state.rng("contrast")
    owners, weight = atoms_by_group(head.groups), atoms.clone()
    draw, (x, mask) = NoisyBatches(rows, atoms, rng, ranks), rows.sample(rng, 2 * BATCH).load(atoms)
    energies = class_energies(x, mask, atoms, owners, coder)
    gaps = energies.mean(1) - energies.amin(1)
    temperature = max(_SOFTNESS * float(gaps.clamp_max(10 * gaps.median()).mean()), 1e-12)

    def loss() -> Tensor:
        views, seen, targets = draw()
        energies = class_energies(views, seen, unit_rows(weight), owners, coder)
        return residual_contrast(energies, targets, temperature) / BATCH

    losses = descend([weight], loss, steps, 0.03 / math.sqrt(atoms.shape[1]), ranks)
    for _ in state.progress.track(enumerate(losses), steps, "contrast_loss"):
        yield weight.detach().copy_(unit_rows(weight.detach()))


def class_energies(
    x: Tensor, mask: Tensor | None, atoms: Tensor, owners: tuple[Tensor, ...], coder: Coder
) -> Tensor:
    """Squared residuals (rows, classes), differentiable in the atoms.

    The codes are held fixed, as at a least-squares solution no gradient flows through them.
    """
    with torch.no_grad():
        codes = [code_with(coder, x, atoms[own], mask).to_dense().T for own in owners]
    # A class with fewer atoms than others is padded with atom 0, at a coefficient of 0.
    z = pad_sequence(codes, batch_first=True).mT
    atoms = atoms[pad_sequence(list(owners), batch_first=True)]
    if mask is not None:
        return ((x - z @ atoms) * mask).square().sum(2).T
    products, gram = (atoms.flatten(0, 1) @ x.T).unflatten(0, atoms.shape[:2]), atoms @ atoms.mT
    return x.square().sum(1, keepdim=True) + (z * (z @ gram - 2 * products.mT)).sum(2).T
