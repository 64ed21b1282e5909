"""The stage that trains the classes' atoms against each other."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from torch import Tensor

from cdl_lightning.dictionary.contrast import contrast_atoms
from cdl_lightning.model.classifier import Classifier, is_clearly_lower
from cdl_lightning.training.evaluation import best_on_validation
from cdl_lightning.training.state import FitState

_VALIDATIONS = 4


def contrast_residuals(state: FitState, steps: int) -> None:
    """Keeps the atoms of the step with the best validation Brier score, which may be step 0."""
    head = state.head
    assert isinstance(head, Classifier)
    if state.is_refitting:
        for atoms in islice(_train(state, head, steps), state.chosen["contrast_steps"]):
            state.layer.set_atoms(atoms)
        return
    kept_steps = 0
    if steps:
        kept_steps, atoms, head = _best_step(state, head, steps)
        state.layer.set_atoms(atoms)
    state.head = head
    state.chosen |= {"contrast_steps": kept_steps, "joint_share": head.joint_share}


def _best_step(state: FitState, head: Classifier, steps: int) -> tuple[int, Tensor, Classifier]:
    start, best = best_on_validation(state, [head], 0)[0], (0, state.atoms(), head)
    least, every = start.mean(), -(-steps // _VALIDATIONS)
    # The loss trains each class's own code, which changes what the joint one adds.
    heads = [
        replace(head, joint_share=share) for share in dict.fromkeys([head.joint_share, 0.0, 0.5])
    ]
    for step, atoms in enumerate(_train(state, head, steps), 1):
        if step % every and step < steps:
            continue
        state.layer.set_atoms(atoms)
        scores, winner = best_on_validation(state, heads, step)
        if scores.mean() <= least:
            best, least = (step, state.atoms(), winner), scores.mean()
        elif 2 * step >= steps and not best[0] and is_clearly_lower(start, scores):
            break
    return best


def _train(state: FitState, head: Classifier, steps: int) -> Iterator[Tensor]:
    start, rng = (state.atoms(), head.groups, state.layer.coder), state.stream("contrast")
    descent = contrast_atoms(*start, state.rows.labelled(), steps, rng, state.ranks)
    return state.track(descent, steps, "contrast_loss")
