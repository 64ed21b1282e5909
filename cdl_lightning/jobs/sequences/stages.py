"""The stage that fits a classifier of sequences: their features, and ridge regression on those."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from cdl_lightning.base.seeds import torch_stream
from cdl_lightning.data.rows import Rows
from cdl_lightning.data.split import folds
from cdl_lightning.jobs.sequences.head import (
    Scales,
    SequenceFeatures,
    SequenceHead,
    outline,
    unbroken,
)
from cdl_lightning.jobs.tables.head import centred_one_hot
from cdl_lightning.training.state import FitState, Outcome

# Windows and outlines are measured on this many sequences.
SAMPLED = 512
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


def fit_ridge(state: FitState, scales: Scales) -> Outcome:
    """Fit the head on the labelled samples. A refit keeps its features and its calibration."""
    present = state.head if isinstance(state.head, SequenceHead) else None
    features = present or fit_features(state, scales)
    rows, classes = state.rows.labelled(), state.classes()
    part = folds(rows, -(-len(rows) // _MOST_AT_ONCE), state.rng("parts"))
    fits = [_ridge(features, rows[part == number], len(classes)) for number in np.unique(part)]
    means = (torch.stack(each).mean(0) for each in zip(*fits, strict=True))
    coefficients, intercept = map(state.ranks.first, means)
    if present is None:
        state.head = SequenceHead(
            **vars(features), classes=classes, coefficients=coefficients, intercept=intercept
        )
    else:
        state.head = replace(present, coefficients=coefficients, intercept=intercept)
    return Outcome(asks_for_refit=True)


def fit_features(state: FitState, scales: Scales) -> SequenceFeatures:
    """The layer's atoms, with thresholds and frequencies that suit the rows."""
    atoms = state.atoms("cpu")
    rng, filters = state.rng("features"), scales.filters(atoms)
    x, mask = state.rows.sample(rng, SAMPLED).load()
    windows = scales.random_windows(*scales.standardised(x, mask), rng)
    responses = np.sort((filters @ windows.mT).flatten(0, 1).numpy())
    places = (np.arange(4) + rng.random((len(atoms), 1))) / 4 * responses.shape[1]
    n_channels, n_steps = len(scales.centre), state.dataset.schema.shape[0]
    outlines = outline(*unbroken(scales, x, mask), min(256, n_steps, max(1024 // n_channels, 8)))
    outlines = outlines - outlines.mean(0)
    spread = _spread(outlines.flatten(1)).view(*outlines.shape[1:], 1)
    generator = torch_stream(state.seed, "outline")
    draws = torch.randn(*outlines.shape[1:], 256, generator=generator)
    return SequenceFeatures(
        **vars(scales),
        atoms=atoms,
        thresholds=torch.from_numpy(np.take_along_axis(responses, places.astype(int), 1)),
        frequencies=draws * 0.5**0.5 / spread,
        top_frequency=getattr(state.rows.source, "top_frequency", 0.0),
    )


def _spread(centred: Tensor) -> Tensor:
    """Divisors that nearly standardise the columns, and give the rows a mean square of 1."""
    deviations = centred.square().mean(0).sqrt()
    spread = deviations + 0.1 * deviations.mean() + 1e-6
    return spread * (deviations / spread).norm().clamp_min(1)


def standardised_features(
    features: SequenceFeatures, rows: Rows
) -> tuple[list[Tensor], Tensor, Tensor]:
    """Their blocks; and the mean and the divisor of all."""
    chunks = (features.features(*chunk.load()) for chunk in rows.chunks())
    blocks = [torch.cat(parts) for parts in zip(*chunks, strict=True)]
    mean, spreads = torch.cat([block.mean(0) for block in blocks]), []
    for block in blocks:
        spreads.append(_spread(block.sub_(block.mean(0))))
        block.div_(spreads[-1])
    return blocks, mean, torch.cat(spreads)


def _ridge(features: SequenceFeatures, rows: Rows, n_classes: int) -> tuple[Tensor, Tensor]:
    """The coefficients and intercept, solved in the dual.

    The candidates are averaged with weights of ``(leave-one-out error) ** (-samples / 4)``.
    """
    blocks, mean, spread = standardised_features(features, rows)
    labels, shares = centred_one_hot(rows.targets, n_classes)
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
