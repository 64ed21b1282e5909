"""The plan of a table's classifier, and its stages: place the prototypes, and weigh the columns."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from cdl_lightning.data.preprocessing import Preprocessing
from cdl_lightning.dictionary.groups import share_atoms
from cdl_lightning.jobs.recipe import Recipe
from cdl_lightning.jobs.settings import MOST_NUMBERS
from cdl_lightning.jobs.tables.column_weights import ROWS_PER_STEP, learn_kernel
from cdl_lightning.jobs.tables.head import MaternKernel, PrototypeClassifier, centred_one_hot
from cdl_lightning.jobs.tables.prototypes import find_prototypes, max_prototypes
from cdl_lightning.model.calibration import is_clearly_lower
from cdl_lightning.training.evaluation import best_on_validation
from cdl_lightning.training.options import DataOptions
from cdl_lightning.training.plan import Plan
from cdl_lightning.training.state import FitState, Outcome

# Missing cells are imputed, since the kernel needs whole rows.
TABLE_PREPROCESSING = Preprocessing(warp=True, impute=True)
# By default there are up to this many prototypes for each class, within these limits on the total.
_PROTOTYPES_PER_CLASS = 96
_PROTOTYPE_LIMITS = (512, 1536)
# The steps of Adam on the leave-one-out cross-entropy, for the column weights and the ridge.
_COLUMN_WEIGHT_STEPS = 25


def plan_table(options: DataOptions, recipe: Recipe, class_sizes: np.ndarray, width: int) -> Plan:
    """The plan for classes of these sizes, whose rows have ``width`` preprocessed columns."""
    n_prototypes = recipe.n_atoms or _default_n_prototypes(class_sizes, width)
    share_atoms(n_prototypes, class_sizes)  # This refuses too few.
    steps = _COLUMN_WEIGHT_STEPS if recipe.contrast_steps is None else recipe.contrast_steps
    method = f"kernel ridge on {n_prototypes:,} prototypes"
    return Plan(
        data=options,
        dictionary=None,
        stages=(
            partial(place_prototypes, n_prototypes=n_prototypes),
            partial(weigh_columns, steps=steps),
        ),
        chosen={"n_atoms": n_prototypes, "classifier": method},
        method=method,
    )


def _default_n_prototypes(class_sizes: np.ndarray, width: int) -> int:
    """As many as the rows can make and the limits allow, but at least one for each class."""
    n_classes = len(class_sizes)
    usual_limit = int(np.clip(_PROTOTYPES_PER_CLASS * n_classes, *_PROTOTYPE_LIMITS))
    limit = max(n_classes, min(usual_limit, MOST_NUMBERS // width))
    return min(limit, int(max_prototypes(class_sizes).sum()))


def place_prototypes(state: FitState, n_prototypes: int) -> Outcome:
    """Fit the head on the means of clusters of each class's rows.

    In the refit the clusters are found by the kernel that has been learned since.
    """
    rows = state.rows.labelled()
    if isinstance(state.head, PrototypeClassifier):
        kernel = state.head.kernel
    else:
        x, _ = rows.sample(state.rng("prototypes")).load()
        kernel = MaternKernel.plain(x.float())

    quotas = share_atoms(n_prototypes, max_prototypes(state.class_sizes()))
    prototypes = find_prototypes(rows, quotas, kernel, state.rng("prototypes"))
    prototype_classes = torch.repeat_interleave(torch.from_numpy(quotas))
    state.head = _fitted_head(state, prototypes, prototype_classes, kernel)
    return Outcome(asks_for_refit=True)


def weigh_columns(state: FitState, steps: int) -> Outcome:
    """Learn a weight for each column, and keep those unless the held-out rows are clearly worse."""
    assert isinstance(state.head, PrototypeClassifier)
    kept_steps = 0
    if steps:
        weighted_head = _with_learned_weights(state, steps)
        plain = best_on_validation(state, [state.head], step=0)
        weighted = best_on_validation(state, [weighted_head], step=steps)
        if not is_clearly_lower(plain.brier_scores, weighted.brier_scores):
            state.head = weighted_head
            kept_steps = steps
    return Outcome(
        chosen={"column_weight_steps": kept_steps},
        refit=partial(_weigh_columns_again, steps=kept_steps),
    )


def _weigh_columns_again(state: FitState, steps: int) -> None:
    """The refit: learn the weights again if the steps draw each row twice or more on average.

    Among more rows than that, the held-out ones would not change the weights.
    """
    n_drawn_rows = steps * ROWS_PER_STEP
    if n_drawn_rows >= 2 * len(state.rows):
        state.head = _with_learned_weights(state, steps)


def _with_learned_weights(state: FitState, steps: int) -> PrototypeClassifier:
    """A head with the present prototypes, and the kernel that ``steps`` steps of Adam reach."""
    head = state.head
    assert isinstance(head, PrototypeClassifier)
    descent = learn_kernel(state.rows.labelled(), len(head.classes), steps, state.rng("contrast"))
    kernels = list(state.progress.track(descent, steps, "contrast_loss"))
    return _fitted_head(state, head.prototypes, head.prototype_classes, kernels[-1])


def _fitted_head(
    state: FitState, prototypes: Tensor, prototype_classes: Tensor, kernel: MaternKernel
) -> PrototypeClassifier:
    """Solve for the coefficients. All ranks get rank 0's head, with any calibration so far."""
    rows = state.rows.labelled().sample(state.rng("coefficients"))
    x, _ = rows.load()
    classes = state.classes()
    labels, intercept = centred_one_hot(rows.targets, len(classes), rows.weights)
    # Repeating the whole table must not weaken the ridge.
    weights = torch.from_numpy(rows.weights / rows.usual_repeats())
    coefficients = kernel.coefficients(x, labels, prototypes, weights)
    importance = _column_importance(x, kernel, rows.preprocessor.sources)

    from_rank_zero = state.ranks.first
    head = PrototypeClassifier(
        classes=classes,
        prototypes=from_rank_zero(prototypes),
        prototype_classes=from_rank_zero(prototype_classes),
        column_weights=from_rank_zero(kernel.column_weights),
        ridge=from_rank_zero(kernel.ridge),
        coefficients=from_rank_zero(coefficients),
        intercept=from_rank_zero(intercept),
        importance=from_rank_zero(importance),
    )
    if isinstance(state.head, PrototypeClassifier):
        return _with_calibration_of(state.head, head)
    return head


def _with_calibration_of(
    calibrated: PrototypeClassifier, head: PrototypeClassifier
) -> PrototypeClassifier:
    """A refitted ``head`` has no held-out rows left, so it takes over the earlier calibration."""
    return replace(
        head,
        temperature=calibrated.temperature,
        offsets=calibrated.offsets,
        log_prior=calibrated.log_prior,
        trust=calibrated.trust,
    )


def _column_importance(x: Tensor, kernel: MaternKernel, sources: Tensor) -> Tensor:
    """Each input column's share of the kernel's squared distances between the rows ``x``.

    ``sources`` has the input column that each column of ``x`` stands for.
    """
    variances = (x.var(0, correction=0) * kernel.column_weights**2).double() + 1e-12
    return sources.bincount(weights=variances / variances.sum())
