"""The final stage of a recording's fit: calibrating its scores on windows that were held out."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.dictionary.groups import atoms_by_group
from cdl_lightning.jobs.detection.relations import Relations, fit_relations
from cdl_lightning.jobs.detection.stages import threshold_for
from cdl_lightning.jobs.recordings.descriptors import N_FOLDS
from cdl_lightning.jobs.recordings.head import SeriesHead
from cdl_lightning.jobs.recordings.limits import N_TRAINING_BLOCKS, BlockMaxima
from cdl_lightning.jobs.recordings.recording import Recording
from cdl_lightning.jobs.recordings.scoring import (
    NOT_JUDGED,
    Measurements,
    StepScorer,
    steps_per_chunk,
)
from cdl_lightning.jobs.recordings.statistics import WINDOWS
from cdl_lightning.jobs.recordings.windows import Windows, WindowSample
from cdl_lightning.jobs.recordings.written_times import StoredTime, store_time
from cdl_lightning.kernels import window_scores
from cdl_lightning.report.summary import ANOMALY_MEASURE
from cdl_lightning.training.state import FitState, Outcome

# An atom's usual residual is pulled toward its member's, as if by so many windows.
_PRIOR_WINDOWS = 5
# Before they are averaged, residuals are cut to this multiple of one of these quantiles.
_RESIDUAL_CEILING_FACTOR = 3
_CEILING_QUANTILE_IF_CLEAN = 0.99
_CEILING_QUANTILE_IF_CONTAMINATED = 0.75

# With anomalies, a tail is at most these multiples of the quartiles' distances from the median.
_MAX_TAIL_PER_UPPER_QUARTILE = 8
_MAX_TAIL_PER_LOWER_QUARTILE = 14
_MIN_DESCRIPTOR_TAIL = 0.5
# Later levels stray further than those that a clean recording's members have learned.
_LEVEL_TAIL_FACTOR = 2
# Each descriptor's tail is scaled to 1, so a much longer tail of the steps is the anomalies' own.
_MIN_STEP_TAIL = 0.8
_MAX_STEP_TAIL_IF_CONTAMINATED = 1.3
# The default threshold is so many tails above the median score.
_THRESHOLD_TAILS = 1.5

# Relations are fitted on at most so many steps, which are cut to so many spreads from the centre.
_MAX_RELATION_STEPS = 4000
_MAX_RELATION_SPREADS = 5
# Channels are related if the others predict one of them within this share of its spread.
_MAX_RELATED_ERROR = 0.67
# That channel must also vary, by this share of its spread.
_MIN_RELATED_DEVIATION = 0.5


def fit_series_head(state: FitState, contamination: float | None, is_clean: bool) -> Outcome:
    """Calibrate the residuals, fit the relations, find the limits, and set the threshold.

    Args:
        state: The fit, whose members have been trained. It receives the head.
        contamination: The share of the steps to flag, or None to flag what clearly stands out.
        is_clean: Whether the training recording is normal throughout.
    """
    assert state.groups is not None
    windows = Windows.of(state.split.everything)
    atoms = state.model.atoms
    head = _head_with_calibrated_residuals(windows, atoms, state.groups.of_atom, is_clean)
    head = replace(head, **vars(_fit_channel_relations(windows, state.rng("relations"))))

    block_maxima, scores = _block_maxima_and_window_scores(head, atoms, windows)
    limit_score = _default_threshold(scores, is_clean)
    head = replace(
        head,
        threshold=limit_score,
        limit_score=limit_score,
        block_maxima=torch.from_numpy(block_maxima.values),
        block_length=block_maxima.block_length,
        last_samples=_last_samples(windows.grid, head.n_history_steps),
        last_time=windows.recording.last_time,
        last_written_time=_last_written_time(windows.recording),
    )
    if contamination is not None:
        scores = _step_scores(head, atoms, windows)
        head = replace(head, threshold=threshold_for(scores, contamination))

    state.head = head
    held_out = {
        "measure": ANOMALY_MEASURE,
        "value": float(np.median(scores)),
        "rows": windows.recording.n_sampled_steps,
        "unit": "steps",
        "split": "time blocks",
    }
    return Outcome(measured={"held_out": held_out, "threshold": head.threshold})


class _ResidualScales(NamedTuple):
    """One descriptor's part of the ``Calibration``."""

    usual_residuals: ndarray
    median: float
    tail: float


def _head_with_calibrated_residuals(
    windows: Windows, atoms: Tensor, groups: Tensor, is_clean: bool
) -> SeriesHead:
    """A head that can score windows, but has no relations, limits or threshold yet."""
    atom_indices_by_member = atoms_by_group(groups)
    scales = []
    for number, sample in enumerate(windows.samples):
        first_member = N_FOLDS * number
        atom_indices = atom_indices_by_member[first_member : first_member + N_FOLDS]
        members = [atoms[indices] for indices in atom_indices]
        scales.append(_residual_scales(windows, sample, members, is_clean))
    usual_residuals = np.concatenate([scale.usual_residuals for scale in scales])
    return SeriesHead(
        groups=groups,
        windowing=windows.windowing,
        usual_residuals=torch.from_numpy(usual_residuals),
        residual_medians=torch.tensor([scale.median for scale in scales], dtype=torch.float64),
        residual_tails=torch.tensor([scale.tail for scale in scales], dtype=torch.float64),
        is_clean=is_clean,
        channel_profiles=torch.from_numpy(np.stack(windows.profiles)),
    )


def _residual_scales(
    windows: Windows, sample: WindowSample, members: Sequence[Tensor], is_clean: bool
) -> _ResidualScales:
    """Calibrate one descriptor, whose ``members`` are the atoms that each fold was hidden from.

    An atom's usual residual comes from the windows that its member learned. The median and the
    tail come from each window's relative residual in the member that has not seen it.
    """
    span = sample.descriptor.span
    residuals, atom_indices = _code_with_one_atom(windows.rows_of(sample), members)
    window_folds = windows.folds.of_windows(sample.starts, span)
    usual_residuals = []
    relative_residuals = np.empty(len(sample.starts))
    for fold, member in enumerate(members):
        is_learned = windows.folds.are_apart(fold, sample.starts, span)
        usual = sample.rounding_residual + _mean_residual_by_atom(
            residuals[is_learned, fold], atom_indices[is_learned, fold], len(member), is_clean
        )
        usual_residuals.append(usual)
        is_held_out = window_folds == fold
        held_out_atoms = atom_indices[is_held_out, fold]
        relative_residuals[is_held_out] = residuals[is_held_out, fold] / usual[held_out_atoms]

    tail = max(_tail(relative_residuals, is_clean), _MIN_DESCRIPTOR_TAIL)
    if is_clean and sample.descriptor.aspect == "level":
        tail *= _LEVEL_TAIL_FACTOR
    median = float(np.median(relative_residuals))
    return _ResidualScales(np.concatenate(usual_residuals), median, tail)


def _code_with_one_atom(rows: ndarray, members: Sequence[Tensor]) -> tuple[ndarray, ndarray]:
    """Each row's residual in each member, and its atom's number within it; both (rows, members)."""
    atom_columns = torch.cat(list(members)).T.contiguous().numpy()
    member_bounds = np.cumsum([0, *map(len, members)])
    residuals = np.empty((len(rows), N_FOLDS))
    atom_indices = np.empty((len(rows), N_FOLDS), np.int64)
    work = np.empty((2, atom_columns.shape[1]))
    window_scores.nearest_atoms(rows, atom_columns, member_bounds, work, (residuals, atom_indices))
    return residuals, atom_indices - member_bounds[:-1]


def _mean_residual_by_atom(
    residuals: ndarray, atom_indices: ndarray, n_atoms: int, is_clean: bool
) -> ndarray:
    """The mean residual of each atom's windows, shrunk toward the mean of all.

    Large residuals are cut first, so that an anomaly among the windows makes no atom lenient.
    """
    quantile = _CEILING_QUANTILE_IF_CLEAN if is_clean else _CEILING_QUANTILE_IF_CONTAMINATED
    residuals = residuals.clip(max=_RESIDUAL_CEILING_FACTOR * np.quantile(residuals, quantile))
    sums = np.bincount(atom_indices, weights=residuals, minlength=n_atoms)
    counts = np.bincount(atom_indices, minlength=n_atoms)
    return (sums + _PRIOR_WINDOWS * residuals.mean()) / (counts + _PRIOR_WINDOWS)


def _tail(scores: ndarray, is_clean: bool) -> float:
    """The distance from the median to the 99th percentile.

    Unless the recording is clean, that percentile may be an anomaly, so the quartiles bound it.
    """
    p25, median, p75, p99 = np.quantile(scores, [0.25, 0.5, 0.75, 0.99])
    tail = p99 - median
    if not is_clean:
        tail = min(
            tail,
            _MAX_TAIL_PER_UPPER_QUARTILE * (p75 - median),
            _MAX_TAIL_PER_LOWER_QUARTILE * (median - p25),
        )
    return float(tail)


def _fit_channel_relations(windows: Windows, rng: np.random.Generator) -> Relations:
    """Fit Gaussians to the standardised signals, and keep them if they predict some channel."""
    n_channels, n_steps = windows.signals.shape
    stride = math.ceil(n_steps / _MAX_RELATION_STEPS)
    samples = (windows.signals[:, ::stride].T - windows.profiles.centre) / windows.profiles.spread
    samples = samples[~np.isnan(samples).all(1)]
    x = torch.from_numpy(samples.clip(-_MAX_RELATION_SPREADS, _MAX_RELATION_SPREADS))

    relations, _ = fit_relations(x, torch.arange(n_channels), rng, n_components=1)
    if relations.usual_errors is None:
        return relations
    # A usual error is a 95th percentile, which is about two standard deviations.
    is_predicted = relations.usual_errors < 2 * _MAX_RELATED_ERROR
    varies = x.nan_to_num().std(0) > _MIN_RELATED_DEVIATION
    return relations if (is_predicted & varies).any() else Relations()


def _block_maxima_and_window_scores(
    head: SeriesHead, atoms: Tensor, windows: Windows
) -> tuple[BlockMaxima, ndarray]:
    """The training recording's block maxima, and the window score of each step that has one."""
    block_length = max(len(windows.grid) // N_TRAINING_BLOCKS, 1)
    block_maxima = BlockMaxima.empty(head.windowing.n_channels, block_length)
    scorer = _training_scorer(head, atoms, windows)
    window_scores = []
    for measurements in _measure_in_blocks(scorer, block_length, steps_per_chunk(head)):
        block_maxima.add(measurements.statistics)
        if not block_maxima.n_remaining:
            block_maxima.begin_next_block()
        has_windows = (measurements.top_aspects != NOT_JUDGED).any(0)
        channel_scores = np.nan_to_num(measurements.statistics[WINDOWS][:, has_windows])
        window_scores.append(np.linalg.norm(channel_scores, axis=0).astype(np.float32))
    return block_maxima, np.concatenate(window_scores)


def _step_scores(head: SeriesHead, atoms: Tensor, windows: Windows) -> ndarray:
    """The final score of each step of the training recording that can be judged."""
    scorer = _training_scorer(head, atoms, windows)
    step_scores = []
    for measurements in _measure_in_blocks(scorer, head.block_length, steps_per_chunk(head)):
        scores = scorer.score(measurements)
        is_judged = (scores.changes != NOT_JUDGED).any(0)
        step_scores.append(scores.total[is_judged])
    return np.concatenate(step_scores)


def _training_scorer(head: SeriesHead, atoms: Tensor, windows: Windows) -> StepScorer:
    """A scorer with the whole training recording in its queue.

    A clean detector will score new recordings, so each window goes to the member that has not seen
    it. Otherwise this very recording is to be judged, and it is scored as it will be then.
    """
    segment_length = windows.folds.segment_length if head.is_clean else 0
    scorer = StepScorer(head, atoms, segment_length=segment_length)
    scorer.append(windows.grid, windows.recording.durations(0, len(windows.grid)))
    return scorer


def _measure_in_blocks(
    scorer: StepScorer, block_length: int, chunk_length: int
) -> Iterator[Measurements]:
    """Empty the scorer's queue in chunks, none of which crosses the end of a block."""
    while scorer.n_queued:
        steps_to_block_end = block_length - scorer.n_measured % block_length
        yield scorer.measure_next(min(steps_to_block_end, chunk_length, scorer.n_queued))


def _default_threshold(window_scores: ndarray, is_clean: bool) -> float:
    max_tail = np.inf if is_clean else _MAX_STEP_TAIL_IF_CONTAMINATED
    tail = np.clip(_tail(window_scores, is_clean), _MIN_STEP_TAIL, max_tail)
    return float(np.median(window_scores) + _THRESHOLD_TAILS * tail)


def _last_written_time(recording: Recording) -> StoredTime | None:
    """The recording's last time as its source writes it, in the form that a model holds."""
    if recording.times is None:
        return None
    (time,) = recording.written_times_of(np.array([recording.times.argmax()]))
    return store_time(time)


def _last_samples(grid: ndarray, n_steps: int) -> Tensor:
    """The grid's last ``n_steps``. A model may hold no NaN, so infinity marks what is missing."""
    samples = torch.tensor(grid[-n_steps:]).double().nan_to_num(nan=torch.inf)
    n_before_start = n_steps - len(samples)
    return torch.nn.functional.pad(samples, (0, 0, n_before_start, 0), value=torch.inf)
