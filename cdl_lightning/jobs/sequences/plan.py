"""Classifying sequences: K-SVD on windows, NT-Xent on pooled codes, and ridge regression."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cdl_lightning.base.seeds import numpy_stream, torch_stream
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.preprocessing import Preprocessing
from cdl_lightning.data.rows import Rows
from cdl_lightning.data.schema import Block
from cdl_lightning.data.split import folds
from cdl_lightning.jobs.recipe import Recipe, steps_for
from cdl_lightning.jobs.sequences.head import Crop, SequenceHead, SequenceLayer, outline, unbroken
from cdl_lightning.jobs.sequences.reading import as_sequences
from cdl_lightning.jobs.tables.head import centred_one_hot
from cdl_lightning.training.batches import DataOptions
from cdl_lightning.training.pretraining import Pretraining
from cdl_lightning.training.state import FitState, Plan

_UNUSED = ("sparsity", "pretrain_sparsity", "coder", "negatives", "reconstruction")
_UNUSED_STAGES = ("assignment", "refine_method", "penalty", "contrast_steps")
_ATOMS, _STEPS, _SAMPLED, _TRIED = 32, 10, 512, 600
# Candidate weights of the feature blocks, from the most shift-invariant to the least.
_BLOCK_WEIGHTS = torch.tensor(
    [
        [1, 2, 1, 0.2, 0.4, 0.1, 0.1],
        [1, 2, 1, 1.0, 2.0, 0.5, 0.5],
        [0.3, 0.6, 0.3, 1.0, 2.0, 2.0, 2.0],
        [0.3, 0.6, 0.3, 0.3, 0.6, 4.0, 4.0],
    ]
)
_RIDGES = torch.tensor([0.001, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0])
# More samples than this are dealt into parts, whose regressions are averaged.
_MOST_AT_ONCE = 2500


def plan(dataset: Dataset, data: DataOptions, recipe: Recipe, progress: bool) -> Plan:
    dataset.class_sizes()  # Refuses labels that cannot be learned.
    result = plan_atoms(dataset, data, recipe)
    chosen = {"classifier": f"ridge on the pooled codes of {result.layer.n_atoms:,} atoms"}
    return replace(result, stages=(fit_ridge,), chosen={**chosen, **result.chosen})


def plan_atoms(dataset: Dataset, data: DataOptions, recipe: Recipe) -> Plan:
    """K-SVD's atoms, and their pretraining."""
    unused = [*recipe.changed(*_UNUSED, *_UNUSED_STAGES)]
    unused += ["preprocessing"] if data.preprocessing else []
    if unused or not recipe.starts_from("data", "random"):
        names = " or ".join(unused or ["this start"])
        raise ValueError(f"a model of sequences does not use {names}: leave it out")
    shape, rng = dataset.schema.shape, numpy_stream(data.seed, "windows")
    data = data.filled(val_fraction=0.2, preprocessing=Preprocessing())
    data = data.filled(augment=[Crop(shape[1])], batch_size=32)
    train, n_atoms = data.split(dataset).train, recipe.n_atoms or _ATOMS
    n_iter: int | None = 3 if recipe.refine_iter is None else recipe.refine_iter
    n_iter = None if recipe.starts_from("random") else 0 if recipe.fixed else n_iter
    raw = train.sample(rng, _SAMPLED).raw().unflatten(1, shape)
    layer = SequenceLayer.learned(raw, n_atoms, n_iter, rng)
    pretraining = Pretraining(
        temperature=0.2,
        positives="views" if dataset.classes is None else "class",
        learning_rate=0.15 / math.sqrt(layer.n_features),
    )
    chosen = {"preprocessing": "whitened windows", "refinement_passes": n_iter or 0}
    steps = steps_for(len(train), data, _STEPS, epochs=20)
    return Plan(data, pretraining=pretraining, steps=steps, layer=layer, chosen=chosen)


def fit_ridge(state: FitState) -> None:
    """Fits the head on the features of the labelled samples. A refit keeps its calibration."""
    state.request_refit()
    rows, atoms = state.rows.labelled(), state.atoms("cpu")
    classes = tuple(np.asarray(state.dataset.classes).tolist())
    head = state.head if isinstance(state.head, SequenceHead) else blank_head(state, atoms, classes)
    part = folds(rows, -(-len(rows) // _MOST_AT_ONCE), state.stream("parts"))
    fits = [_ridge(head, atoms, rows[part == number]) for number in np.unique(part)]
    means = (torch.stack(each).mean(0) for each in zip(*fits, strict=True))
    coefficients, intercept = map(state.ranks.first, means)
    state.head = replace(head, coefficients=coefficients, intercept=intercept)


def blank_head(state: FitState, atoms: Tensor, classes: tuple) -> SequenceHead:
    """With all that the features need, and no coefficients yet."""
    scales: Any = state.layer.scales
    rng, filters = state.stream("features"), scales.filters(atoms)
    x, mask = state.rows.sample(rng, _SAMPLED).load()
    windows = scales.random_windows(*scales.standardised(x, mask), rng)
    responses = np.sort((filters @ windows.mT).flatten(0, 1).numpy())
    places = (np.arange(4) + rng.random((len(atoms), 1))) / 4 * responses.shape[1]
    n_channels, n_steps = len(scales.centre), state.dataset.schema.shape[0]
    outlines = outline(*unbroken(scales, x, mask), min(256, n_steps, max(1024 // n_channels, 8)))
    outlines = outlines - outlines.mean(0)
    spread = _spread(outlines.flatten(1)).view(*outlines.shape[1:], 1)
    generator = torch_stream(state.options.seed, "outline")
    draws = torch.randn(*outlines.shape[1:], 256, generator=generator)
    return SequenceHead(
        **vars(scales),
        groups=torch.arange(len(filters)).repeat_interleave(filters.shape[1]),
        classes=classes,
        thresholds=torch.from_numpy(np.take_along_axis(responses, places.astype(int), 1)),
        frequencies=draws * 0.5**0.5 / spread,
        coefficients=torch.empty(0),
        intercept=torch.empty(0),
        top_frequency=getattr(state.rows.source, "top_frequency", 0.0),
    )


def _spread(centred: Tensor) -> Tensor:
    """Divisors that nearly standardise the columns, and give the rows a mean square of 1."""
    deviations = centred.square().mean(0).sqrt()
    spread = deviations + 0.1 * deviations.mean() + 1e-6
    return spread * (deviations / spread).norm().clamp_min(1)


def standardised_features(
    head: SequenceHead, atoms: Tensor, rows: Rows
) -> tuple[list[Tensor], Tensor, Tensor]:
    """Their blocks; and the mean and the divisor of all."""
    chunks = (head.features(atoms, *chunk.load()) for chunk in rows.chunks())
    blocks = [torch.cat(parts) for parts in zip(*chunks, strict=True)]
    mean, spreads = torch.cat([block.mean(0) for block in blocks]), []
    for block in blocks:
        spreads.append(_spread(block.sub_(block.mean(0))))
        block.div_(spreads[-1])
    return blocks, mean, torch.cat(spreads)


def _ridge(head: SequenceHead, atoms: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
    """The coefficients and intercept, solved in the dual.

    The candidates are averaged with weights of ``(leave-one-out error) ** (-samples / 4)``.
    """
    blocks, mean, spread = standardised_features(head, atoms, rows)
    labels, shares = centred_one_hot(rows.targets, len(head.classes))
    grams, errors, duals = torch.stack([block @ block.T for block in blocks]), [], []
    for weights in _BLOCK_WEIGHTS:
        values, vectors = torch.linalg.eigh(torch.tensordot(weights, grams, 1) + 1)
        gains = 1 / (values.clamp_min(0) + _RIDGES[:, None])
        duals.append(vectors @ (gains[..., None] * (vectors.T @ labels)))
        free = gains @ vectors.square().T  # One minus each sample's leverage, over the ridge.
        errors.append((duals[-1] / free[..., None]).square().sum((1, 2)) + 1e-12)
    averaging = (-len(labels) / 4 * torch.cat(errors).log()).softmax(0).view(len(duals), -1)
    by_block = torch.einsum("wr,wb,wrnc->bnc", averaging, _BLOCK_WEIGHTS, torch.stack(duals))
    coefficients = torch.cat([block.T @ dual for block, dual in zip(blocks, by_block, strict=True)])
    coefficients /= spread[:, None]
    return coefficients, shares - mean.double() @ coefficients.double()


def suits_better(dataset: Dataset, data: DataOptions) -> bool:
    """Whether flat rows have a lower Brier score as sequences than by the usual classifier.

    They are tried only if neighbouring columns correlate, and on a sample of the rows.
    """
    schema, rng = dataset.schema, numpy_stream(data.seed, "sequences")
    if dataset.kind != "rows" or dataset.classes is None or len(schema.shape) > 1:
        return False
    if schema.image_shape or schema.categories or schema.calendar or schema.n_features < 16:
        return False
    rows = dataset.rows.labelled().sample(rng, _TRIED)
    x = (rows.raw() - rows.raw().nanmean(0)).nan_to_num()
    if torch.cosine_similarity(x[:, 1:], x[:, :-1], 0).median() < 0.3:
        return False
    fold, errors = folds(rows, 3, rng), []
    for number in np.unique(fold)[: 1 if len(rows) > 300 else 3]:
        train, test = rows[fold != number], rows[fold == number]
        block = Block(train.raw().numpy(), schema, dataset.labels(train))
        part, truth = Dataset.checked(block, unlabelled=None), dataset.labels(test)[:, None]
        if len(np.asarray(part.classes)) < 2:
            return False
        as_signals = Recipe(steps=0).fit_quietly(as_sequences(part), data)
        models = Recipe().fit_quietly(part, data), as_signals
        answers = (m.predict_proba(test.raw().numpy()) - (truth == m.classes) for m in models)
        errors.append([np.square(answer).sum(1) for answer in answers])
    as_rows, as_signals = np.concatenate(errors, 1)
    return bool(as_signals.mean() < as_rows.mean())
