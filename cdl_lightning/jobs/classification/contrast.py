"""The stage that trains the classes' atoms against each other.

A row's energy e[c] is its squared residual on the atoms of class c. On noisy views of the rows,
Adam minimises ``cross_entropy(-e / T, class) + 0.03 e[class] / T`` for a fixed temperature T.
"""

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
from cdl_lightning.coders import Coder
from cdl_lightning.data.rows import Rows
from cdl_lightning.data.statistics import shortened
from cdl_lightning.dictionary.residuals import GroupedAtoms
from cdl_lightning.model.classifier import ResidualClassifier
from cdl_lightning.training.evaluation import best_on_validation
from cdl_lightning.training.state import FitState, Outcome

_BATCH_SIZE = 256
# This is divided by the root of the number of features, as the entries of a unit atom are.
_LEARNING_RATE = 0.03
# The held-out rows score this many evenly spaced checkpoints, beside the starting atoms.
_N_CHECKPOINTS = 4
# The loss trains each class's own code, which changes what the joint code adds. So a checkpoint
# is scored with these shares of the joint code too.
_OTHER_JOINT_SHARES = (0.0, 0.5)
# The weight of the true class's energy in the loss, which keeps the atoms near their rows.
_RECONSTRUCTION_WEIGHT = 0.03

# The temperature is this share of the mean gap between a row's mean and least energy.
_TEMPERATURE_SHARE = 0.1
_TEMPERATURE_ROWS = 512
# No row's gap counts for more than this many times the median gap.
_MAX_GAP_RATIO = 10

# The sizes of the noise are measured on this many rows.
_NOISE_SAMPLE_ROWS = 4000
# The length of a view's Gaussian noise, over the median distance of a row from the centre.
_GAUSSIAN_NOISE = 0.6
# The factor on the deviations from class means that are added to a view.
_WITHIN_CLASS_NOISE = 0.8
# No view is longer than this many times the median row.
_MAX_LENGTH_RATIO = 3


@dataclass(frozen=True, eq=False, kw_only=True)
class Contrasted(Outcome):
    kept_steps: int
    """The step whose atoms were kept."""


class _Checkpoint(NamedTuple):
    """The classifier at one step, and its Brier score on the held-out rows."""

    step: int
    atoms: Tensor
    head: ResidualClassifier
    brier_score: float


def contrast_residuals(state: FitState, steps: int) -> Contrasted:
    """Train for up to ``steps`` steps, and keep the checkpoint of the best held-out Brier score.

    That may be the one of step 0, whose atoms are unchanged.
    """
    head = state.head
    assert isinstance(head, ResidualClassifier)
    kept_steps = 0
    if steps:
        best = _best_checkpoint(state, head, steps)
        kept_steps = best.step
        head = best.head
        state.layer.set_atoms(best.atoms)
        state.head = head
    return Contrasted(
        kept_steps=kept_steps,
        chosen={"contrast_steps": kept_steps, "joint_share": head.joint_share},
        refit=partial(_contrast_again, steps=steps, kept_steps=kept_steps),
    )


def _best_checkpoint(state: FitState, head: ResidualClassifier, steps: int) -> _Checkpoint:
    """Train and validate at intervals. Stop if the starting atoms still lead at half way."""
    joint_shares = dict.fromkeys([head.joint_share, *_OTHER_JOINT_SHARES])
    heads = [replace(head, joint_share=share) for share in joint_shares]
    interval = math.ceil(steps / _N_CHECKPOINTS)

    best = _checkpoint(state, [head], step=0)
    for step, atoms in enumerate(_train(state, head, steps), start=1):
        is_due = step % interval == 0 or step == steps
        if not is_due:
            continue
        state.layer.set_atoms(atoms)
        checkpoint = _checkpoint(state, heads, step)
        if checkpoint.brier_score <= best.brier_score:
            best = checkpoint
        elif best.step == 0 and step >= steps / 2:
            break
    return best


def _checkpoint(state: FitState, heads: list[ResidualClassifier], step: int) -> _Checkpoint:
    """The layer's present atoms, with whichever of the ``heads`` scores best on them."""
    best = best_on_validation(state, heads, step)
    return _Checkpoint(step, state.atoms(), best.head, best.brier_scores.mean())


def _contrast_again(state: FitState, steps: int, kept_steps: int) -> None:
    """The refit: follow the same schedule of learning rates, but only up to the kept step."""
    assert isinstance(state.head, ResidualClassifier)
    for atoms in islice(_train(state, state.head, steps), kept_steps):
        state.layer.set_atoms(atoms)


def _train(state: FitState, head: ResidualClassifier, steps: int) -> Iterator[Tensor]:
    """Yield the unit atoms after each step of Adam on the labelled rows."""
    start = state.atoms()
    coder = state.layer.coder
    rows = state.rows.labelled()
    rng = state.rng("contrast")
    batches = NoisyBatches(rows, like=start, rng=rng, ranks=state.ranks)

    x, mask = rows.sample(rng, _TEMPERATURE_ROWS).load(start)
    temperature = temperature_for(class_energies(x, mask, start, head.groups, coder))
    weight = start.clone()

    def batch_loss() -> Tensor:
        batch = batches.draw()
        energies = class_energies(batch.views, batch.mask, unit_rows(weight), head.groups, coder)
        return residual_contrast(energies, batch.targets, temperature) / _BATCH_SIZE

    learning_rate = _LEARNING_RATE / math.sqrt(start.shape[1])
    losses = descend([weight], batch_loss, steps, learning_rate, state.ranks)
    for _ in state.progress.track(enumerate(losses), steps, "contrast_loss"):
        atoms = weight.detach()  # This shares its memory, so the parameter is normalised too.
        atoms.copy_(unit_rows(atoms))
        yield atoms


def temperature_for(energies: Tensor) -> float:
    """A temperature on the scale of the gaps between a row's ``energies``, (rows, classes)."""
    gaps = energies.mean(1) - energies.amin(1)
    mean_gap = float(gaps.clamp_max(_MAX_GAP_RATIO * gaps.median()).mean())
    return max(_TEMPERATURE_SHARE * mean_gap, 1e-12)


def residual_contrast(energies: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """The sum over the rows of ``cross_entropy(-e / T, class) + 0.03 e[class] / T``."""
    logits = -energies / temperature
    true_class_logits = logits.gather(1, targets[:, None]).sum()
    cross_entropy = F.cross_entropy(logits, targets, reduction="sum")
    return cross_entropy - _RECONSTRUCTION_WEIGHT * true_class_logits


def class_energies(
    x: Tensor, mask: Tensor | None, atoms: Tensor, groups: Tensor, coder: Coder
) -> Tensor:
    """Squared residuals, (rows, classes), which are differentiable in the atoms.

    ``groups`` has each atom's class. The codes are held fixed, since at a least-squares solution no
    gradient flows through them.
    """
    classes = GroupedAtoms(atoms.detach(), groups)
    with torch.no_grad():
        codes = classes.separate_codes(x, mask, coder)

    # All classes are computed at once. One with fewer atoms than the k of the largest is padded
    # with the index -1, which is an added column of zeros in the codes.
    padded_indices = pad_sequence(list(classes.by_group), batch_first=True, padding_value=-1)
    z = F.pad(codes, (0, 1)).T[padded_indices].mT  # (classes, rows, k)
    class_atoms = atoms[padded_indices]  # (classes, k, features)
    if mask is not None:
        residuals = (x - z @ class_atoms) * mask
        return residuals.square().sum(2).T

    # ||x - z D||^2 = ||x||^2 + z . (z D D' - 2 x D') needs no residual for each class.
    correlations = (class_atoms.flatten(0, 1) @ x.T).unflatten(0, padded_indices.shape)
    gram = class_atoms @ class_atoms.mT
    row_energies = x.square().sum(1, keepdim=True)
    return row_energies + (z * (z @ gram - 2 * correlations.mT)).sum(2).T


class NoisyBatch(NamedTuple):
    views: Tensor
    mask: Tensor | None
    targets: Tensor


class NoisyBatches:
    """Draws rows by weight, and makes a view of each.

    A view is the row, plus Gaussian noise, plus the difference of two other rows' deviations from
    their class means. That last part varies it in the ways in which rows of one class differ.
    """

    def __init__(self, rows: Rows, like: Tensor, rng: np.random.Generator, ranks: Ranks) -> None:
        """Measure the noise on a sample. The views get the float type and device of ``like``."""
        self.rows = rows
        self.like = like
        self.rng = rng
        self.rank_share = ranks.share(_BATCH_SIZE)
        self.row_probabilities = None
        if rows.all_weights is not None:
            self.row_probabilities = rows.weights / rows.weights.sum()

        sample = rows.thinned(rng).sample(rng, _NOISE_SAMPLE_ROWS)
        x, mask = sample.load(like)
        self.max_length = _MAX_LENGTH_RATIO * x.norm(dim=1).median().clamp_min(1e-12)
        x = shortened(x)
        self.noise_spreads = _gaussian_noise_spreads(x)

        targets = torch.from_numpy(sample.targets).to(x.device)
        deviations = x - class_means(x, targets)[targets]
        if mask is not None:
            deviations = deviations * mask
        self.deviations = _WITHIN_CLASS_NOISE * deviations

    def draw(self) -> NoisyBatch:
        """This rank's share of the next batch."""
        positions = self.rng.choice(len(self.rows), _BATCH_SIZE, p=self.row_probabilities)
        rows = self.rows[positions[self.rank_share]]
        x, mask = rows.load(self.like)

        views = x + self._noise_like(x)
        excess_length = (views.norm(dim=1, keepdim=True) / self.max_length).clamp_min(1)
        views = views / excess_length
        if mask is not None:
            views = views * mask
        return NoisyBatch(views, mask, targets=torch.from_numpy(rows.targets).to(x.device))

    def _noise_like(self, x: Tensor) -> Tensor:
        """Each rank draws the whole batch's noise, so that the number of ranks has no effect."""
        generator = torch.Generator().manual_seed(int(self.rng.integers(2**63)))
        normal = torch.randn(_BATCH_SIZE, x.shape[1], generator=generator)
        pairs = torch.randint(len(self.deviations), (2, _BATCH_SIZE), generator=generator)

        gaussian_noise = self.noise_spreads * normal[self.rank_share].to(x)
        added, subtracted = pairs[:, self.rank_share]
        return gaussian_noise + self.deviations[added] - self.deviations[subtracted]


def _gaussian_noise_spreads(x: Tensor) -> Tensor:
    """Each column's standard deviation of noise: 0 if it is constant, and else the same for all.

    The scale comes from medians, so that a wild row does not set it.
    """
    centred = x - x.median(0).values
    column_varies = centred.any(0)
    median_distance = centred.norm(dim=1).median()
    n_varying = column_varies.sum().clamp_min(1)
    return torch.where(column_varies, _GAUSSIAN_NOISE, 0.0) * median_distance / n_varying.sqrt()
