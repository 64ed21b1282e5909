"""Each step of a recording's method, against its formula or on a planted case."""

import numpy as np
import pandas as pd
import pytest
import torch

import cdl_lightning as cdl
from cdl_lightning.jobs.recordings.channels import ChannelProfiles, find_periods
from cdl_lightning.jobs.recordings.descriptors import Descriptor
from cdl_lightning.jobs.recordings.limits import LOWER, UPPER, BlockMaxima
from cdl_lightning.jobs.recordings.scoring import CHANGES, Measurements, StepScorer
from cdl_lightning.jobs.recordings.stages import _default_threshold
from cdl_lightning.jobs.recordings.statistics import STATISTICS, VALUE, WINDOWS

N_TRAINING_STEPS = 1600
PERIOD = 20


def three_channels(n_steps, seed):
    """A wave, its noisy double, and one that rests at 0 for half of each period."""
    noise = 0.05 * np.random.default_rng(seed).standard_normal((3, n_steps))
    wave = np.sin(2 * np.pi * np.arange(n_steps) / PERIOD)
    return np.stack([wave + noise[0], 2 * wave + noise[1], (wave > 0.1) * (wave + noise[2])], 1)


def fit(novelty):
    detector = cdl.SeriesDetector(novelty=novelty, random_state=0)
    return detector.fit(three_channels(N_TRAINING_STEPS, seed=0)).model_


@pytest.fixture(scope="module")
def clean():
    return fit(novelty=True)


@pytest.fixture(scope="module")
def contaminated():
    return fit(novelty=False)


def scorer_of(model, **options):
    return StepScorer(model.head, model.dictionary.atoms, **options)


def measure(model, x, **options):
    scorer = scorer_of(model, **options)
    scorer.append(x, np.ones(len(x)))
    return scorer.measure_next(len(x))


def test_each_aspect_is_measured_at_its_lengths(clean):
    descriptors = [d for d in clean.head.windowing.descriptors if d.channel == 0]
    spans = {d.aspect: [e.span for e in descriptors if e.aspect == d.aspect] for d in descriptors}
    assert spans == {
        "shape": [10, 12, 20, 40],
        "roughness": [10, 12, 20],
        "amplitude": [10, 12, 30],
        "level": [10, 12, 20],
    }


def test_the_aspects_of_a_window():
    x = np.random.default_rng(0).standard_normal(12)
    expected = {
        "shape": x - x.mean(),
        "roughness": np.log(np.abs(np.diff(x, 2)).reshape(2, 5).mean(1)),
        "amplitude": [np.log(x.std())],
        "level": [x.mean()],
    }
    for aspect, values in expected.items():
        np.testing.assert_allclose(Descriptor(0, aspect, 12).values(x, np.array([0]))[0], values)


def test_the_period_is_a_day_and_the_season_a_week():
    hours = np.arange(24 * 7 * 20)
    x = np.where(hours // 24 % 7 < 5, 1, 0.6) * np.sin(2 * np.pi * hours / 24)
    assert find_periods(x) == (24, 168)


def test_k_svd_turns_a_member_s_only_atom_into_its_windows_first_singular_vector(contaminated):
    descriptors = contaminated.head.windowing.descriptors
    number = [descriptor.aspect for descriptor in descriptors].index("level")
    signal = three_channels(N_TRAINING_STEPS, seed=0)[:, 0].copy()
    rows = descriptors[number].rows(signal, np.arange(N_TRAINING_STEPS - 10))
    expected = np.linalg.svd(rows, full_matrices=False).Vh[0]
    for fold in range(3):
        (atom,) = contaminated.dictionary.atoms[contaminated.head.groups == 3 * number + fold]
        assert (atom[1] / atom[0]).item() == pytest.approx(expected[1] / expected[0], abs=0.005)


def member_scores(model, number, signal, starts):
    """(members, windows): one descriptor's calibrated scores, written out."""
    head = model.head
    rows = head.windowing.descriptors[number].rows(signal, starts)
    scores = []
    for fold in range(3):
        is_member = head.groups == 3 * number + fold
        atoms = model.dictionary.atoms[is_member, : rows.shape[1]].double().numpy()
        products = rows @ atoms.T
        best = np.abs(products).argmax(1)
        residuals = np.linalg.norm(
            rows - (rows * atoms[best]).sum(1)[:, None] * atoms[best], axis=1
        )
        relative = residuals / head.usual_residuals[is_member].numpy()[best]
        median = head.residual_medians[number].item()
        scores.append((relative - median) / head.residual_tails[number].item())
    return np.array(scores)


@pytest.mark.parametrize(("fixture", "combine"), [("clean", np.mean), ("contaminated", np.max)])
@pytest.mark.parametrize("is_watching", [False, True])
def test_a_step_s_window_score(request, fixture, combine, is_watching):
    model = request.getfixturevalue(fixture)
    x = three_channels(300, seed=1)
    x[140:160] = 1.5 * x[140:160] + 0.3
    step = 155
    by_aspect = {}
    for number, descriptor in enumerate(model.head.windowing.descriptors):
        if descriptor.channel == 0 and not (is_watching and descriptor.aspect == "level"):
            span = descriptor.span
            last_start = step - span + 1 if is_watching else step
            starts = np.arange(last_start - span + 1, last_start + 1)
            starts = starts[starts % max(2, span // 8) == 0]
            scores = combine(member_scores(model, number, x[:, 0].copy(), starts), axis=0)
            by_aspect.setdefault(descriptor.aspect, []).append(scores.mean())
    means = np.array([np.mean(scores) for scores in by_aspect.values()]).clip(0)
    expected = np.linalg.norm(10 * np.arcsinh(means / 10))
    statistics = measure(model, x, is_watching=is_watching).statistics
    assert statistics[WINDOWS, 0, step] == pytest.approx(expected, rel=1e-3)


def test_held_out_windows_have_a_median_of_0_and_a_99th_percentile_of_1(clean):
    x = three_channels(N_TRAINING_STEPS, seed=0)
    number = 0
    descriptor = clean.head.windowing.descriptors[number]
    starts = np.arange(N_TRAINING_STEPS - descriptor.span + 1)
    folds = (starts + descriptor.span // 2) // 534  # A third of the recording.
    scores = member_scores(clean, number, x[:, 0].copy(), starts)[folds, starts]
    assert np.median(scores) == pytest.approx(0, abs=1e-3)
    assert np.quantile(scores, 0.99) == pytest.approx(1, abs=1e-3)
    assert clean.head.usual_residuals[clean.head.groups == 3 * number].std() > 0


def test_the_statistics_of_values(clean):
    x = three_channels(300, seed=1)
    measured = dict(zip(STATISTICS, measure(clean, x).statistics[:, 0], strict=True))
    values = pd.Series(x[:, 0])
    short = values.rolling(4).median()
    level = values.rolling(16).median()
    season = clean.head.windowing.seasons[0]
    earlier = pd.concat([short.shift(season), short.shift(2 * season)], axis=1)
    head = clean.head
    standardised = (x - head.profiles.centre) / head.profiles.spread
    errors = head.errors(torch.from_numpy(standardised))[:, 0].numpy()
    expected = {
        "value": values,
        "level": level,
        "baseline": values.rolling(64).median(),
        "jump": short.diff(4),
        "shift": level.diff(16),
        "season": short - short.clip(earlier.min(axis=1), earlier.max(axis=1)),
        "relation": pd.Series(errors * head.profiles.spread[0]).rolling(8).median(),
    }
    assert head.centres.shape[1] == 1
    for name, series in expected.items():
        np.testing.assert_allclose(measured[name][200:], series[200:], atol=1e-6, err_msg=name)


def test_the_lengths_of_runs(clean):
    x = three_channels(200, seed=1)
    x[100:131, 0] = 0.5
    x[106:131, 1] = np.nan
    x[82:84, 2] = 1
    x[84:131, 2] = 0
    frozen, idle, gap = measure(clean, x).statistics[-3:, :, 130]
    assert frozen.tolist() == [30, 0, 0]
    assert idle.tolist() == [0, 0, 47]
    assert gap.tolist() == [0, 25, 0]


@pytest.mark.parametrize(("is_clean", "usual"), [(False, 17), (True, 20)])
def test_a_limit_lies_a_margin_beyond_the_usual_block_maximum(is_clean, usual):
    maxima = BlockMaxima.empty(n_channels=1, block_length=100)
    for height in range(21):
        maxima.add(np.tile([-1.0, height], (len(STATISTICS), 1, 50)))
        maxima.begin_next_block()
    one = np.ones(1)
    profiles = ChannelProfiles(centre=one, spread=4 * one, resting_value=one, slack=0.1 * one)
    bounds = maxima.limits(profiles, is_clean).bounds[..., 0]
    shared_margin = 0.15 * (usual + 1) + 0.25 * 4 + 0.1
    assert bounds[UPPER, VALUE] == pytest.approx(usual + 0.5 * (usual - 10) + shared_margin)
    assert bounds[LOWER, VALUE] == pytest.approx(1 + shared_margin)
    assert bounds[UPPER, STATISTICS.index("frozen")] == 3 * usual + 16


def test_training_is_cut_into_32_blocks(clean):
    assert clean.head.block_length == N_TRAINING_STEPS // 32


def test_a_step_scores_the_higher_of_its_windows_and_its_excess(clean):
    scorer = scorer_of(clean)
    scorer.limits.bounds[UPPER, WINDOWS] = np.nan  # No channel is scaled down for its bursts.
    statistics = np.full((len(STATISTICS), 3, 2), np.nan)
    statistics[WINDOWS] = [[0.1, 30], [0, 40], [0, 0]]
    bound, margin = (part[UPPER, VALUE, 2] for part in scorer.limits)
    statistics[VALUE, 2] = bound + 25 * margin
    scores = scorer.score(
        Measurements(statistics, np.zeros((3, 2), np.int8), np.full((3, 2), np.nan))
    )
    np.testing.assert_allclose(scores.total, [clean.head.threshold + 10 * np.arcsinh(2.5), 50])
    assert CHANGES[scores.changes[2, 0]] == "value"


def test_the_default_threshold_is_one_and_a_half_tails_above_the_median(clean):
    x = three_channels(N_TRAINING_STEPS, seed=0)
    scores = np.linalg.norm(measure(clean, x, segment_length=534).statistics[WINDOWS], axis=0)
    median, high = np.quantile(scores, [0.5, 0.99])
    assert clean.head.threshold == pytest.approx(median + 1.5 * max(high - median, 0.8), rel=1e-4)


def test_anomalies_in_training_lengthen_the_tail_only_up_to_its_bound():
    scores = np.linspace(0, 10, 101)
    assert _default_threshold(scores, is_clean=True) == pytest.approx(5 + 1.5 * 4.9)
    assert _default_threshold(scores, is_clean=False) == pytest.approx(5 + 1.5 * 1.3)
