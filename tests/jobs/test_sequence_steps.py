"""Each step of the classifier of sequences, against a formula or a planted case."""

import numpy as np
import pytest
import torch

import cdl_lightning as cdl
from cdl_lightning.jobs.sequences import ridge
from cdl_lightning.jobs.sequences.atoms import Crop, learned_atoms, soft_pooled_codes
from cdl_lightning.jobs.sequences.job import plan_atoms
from cdl_lightning.jobs.sequences.reading import read_dataset
from cdl_lightning.jobs.sequences.windows import fit_scales
from cdl_lightning.reading import Layout
from cdl_lightning.training.options import DataOptions

LENGTH = 64
WALKS = np.random.default_rng(0).normal(size=(40, LENGTH, 1)).cumsum(1)
ROWS = torch.from_numpy(WALKS).flatten(1)
LABELS = np.arange(40) % 2
EVERY_STEP = (torch.arange(LENGTH).expand(40, -1) + 0.5) / LENGTH


@pytest.fixture(scope="module")
def classifier():
    return cdl.SequenceClassifier(0).fit(WALKS, LABELS)


@pytest.fixture(scope="module")
def head(classifier):
    return classifier.model_.head


def responses_of(head, positions):
    """(dictionaries, their 8 atoms, samples, positions)."""
    windows = head.windows(head.standardised(ROWS, None), positions)
    return (head.filters(head.atoms) @ windows.mT).reshape(-1, 8, *positions.shape)


def test_a_default_classifier_takes_no_pretraining_step(classifier, head):
    assert classifier.summary_["chosen"]["pretraining_steps"] == 0
    assert torch.equal(
        head.atoms, cdl.SequenceClassifier(0, steps=0).fit(WALKS, LABELS).model_.head.atoms
    )


def test_a_setting_of_pretraining_asks_for_ten_steps_with_class_positives():
    dataset = read_dataset(WALKS, LABELS, Layout(sequences=True), seed=0)
    plan = plan_atoms(dataset, DataOptions(), cdl.Recipe(temperature=0.3)).plan
    assert plan.dictionary.steps == 10
    assert plan.dictionary.pretraining.positives == "class"


def test_the_taps_dilations_and_atoms_of_the_scales(head):
    assert head.dilations.tolist() == [1, 2, 3, 4, 6]  # Powers of the root of 2, up to 63 / 8.
    assert head.atoms.shape == (2 * 5 * 32, 9)
    for n_channels, n_taps in ((12, 9), (13, 5)):
        scales, _ = fit_scales(torch.randn(4, 20, n_channels), np.random.default_rng(0))
        assert scales.n_taps == n_taps


def test_windows_are_mean_free_and_whitened():
    scales, windows = fit_scales(torch.from_numpy(WALKS), np.random.default_rng(0))
    assert (torch.ones(9) @ scales.whitening).abs().max() < 1e-4
    variances = torch.linalg.eigvalsh(windows.mT @ windows / windows.shape[1])
    # The least is that of the removed mean. Shrinkage keeps the others under 1.
    assert variances[:, 1:].min() > 0.4 and variances.max() < 1


def test_k_svd_lowers_the_error_of_the_best_atom():
    windows = torch.randn(1, 500, 9)

    def explained(n_passes):
        atoms = learned_atoms(windows, 8, n_passes, np.random.default_rng(0))
        return (windows[0] @ atoms.T).square().amax(1).mean()

    assert explained(3) > 1.05 * explained(0)


def test_a_view_is_cropped_and_noisy():
    x = 10 * torch.randn(50, 1000)
    view, mask = Crop(n_channels=1)(x)
    assert mask[:, 30:-30].all()
    assert mask[:, 0].sum() < 10 and mask[:, -1].sum() < 10
    assert float((view - x).std()) == pytest.approx(0.02 * 10, rel=0.05)


def test_pretraining_pools_a_softmax_over_each_dictionary(head):
    responses = responses_of(head, (torch.arange(32).expand(40, -1) + 0.5) / 32)
    wins = (responses.abs() / 0.5).softmax(1)
    statistics = torch.stack(
        [wins * (responses > 0), wins * (responses <= 0), wins * responses.abs()]
    )
    by_half = statistics.reshape(-1, 40, 2, 16).mean(3)
    codes = (by_half.transpose(0, 1).flatten(1) + 0.01).sqrt()
    torch.testing.assert_close(
        soft_pooled_codes(head, head.atoms, ROWS, None), codes - codes.mean(0)
    )


def test_the_pooled_blocks_count_wins_and_passes_over_the_whole_and_over_parts(head):
    responses = responses_of(head, EVERY_STEP)
    is_winner = responses.abs() == responses.abs().amax(1, keepdim=True)
    wins = (
        torch.stack([responses > 0, responses < 0, responses.abs()], 3) * is_winner[:, :, :, None]
    )
    wins = wins.flatten(0, 1).transpose(0, 1) / LENGTH  # (samples, atoms, 3, time)
    responses = responses.flatten(0, 1).transpose(0, 1)
    passes = (responses[:, :, None] > head.thresholds[..., None]) / LENGTH

    blocks = head.features(ROWS, None)
    for block, expected in (
        (blocks.wins, wins.sum(3).sqrt()),
        (blocks.wins_by_quarter, wins.unflatten(3, (4, -1)).sum(4).sqrt()),
        (blocks.passes, passes.sum(3)),
        (blocks.passes_by_half, passes.unflatten(3, (2, -1)).sum(4)),
    ):
        assert ((block - expected.flatten(1)).abs() < 1e-3).double().mean() > 0.99  # But for ties.
    # An atom has one threshold in each quarter of its responses.
    np.testing.assert_allclose(passes.sum(3).mean((0, 1)), [7 / 8, 5 / 8, 3 / 8, 1 / 8], atol=0.03)


def test_the_outline_gives_statistics_of_intervals_and_a_gaussian_kernel(head):
    outlines = head.standardised(ROWS, None).values[..., 0]
    blocks = head.features(ROWS, None)
    torch.testing.assert_close(blocks.intervals[:, 0], outlines.mean(1))
    torch.testing.assert_close(blocks.intervals[:, 2], outlines.amax(1))
    torch.testing.assert_close(blocks.intervals[:, 4:6], outlines.view(40, 2, -1).mean(2))

    scaled = outlines * head.frequencies[0].std(1)
    kernel = torch.exp(-torch.cdist(scaled, scaled).square() / 2)
    assert kernel.min() < 0.3
    assert (blocks.fourier @ blocks.fourier.T / 256 - kernel).abs().mean() < 0.05


def test_ridge_regressions_are_averaged_by_their_leave_one_out_errors():
    n_samples = 12
    features = torch.randn(7, n_samples, 5) / 5**0.5
    targets = features[0, :, :2] + features[6, :, :2]
    grams = features @ features.mT

    total = torch.zeros(7, n_samples, 2, dtype=torch.float64)
    total_share = 0.0
    for block_weights in ridge._BLOCK_WEIGHTS.double():
        kernel = (block_weights[:, None, None] * grams).sum(0) + 1
        for penalty in ridge._PENALTIES:
            system = kernel + penalty * torch.eye(n_samples)
            error = 0.0
            for i in range(n_samples):
                others = torch.arange(n_samples) != i
                duals = torch.linalg.solve(system[others][:, others], targets[others].double())
                error += (kernel[i, others] @ duals - targets[i]).square().sum()
            share = error ** (-n_samples / 4)
            total += share * block_weights[:, None, None] * system.inverse() @ targets.double()
            total_share += share
    expected = (total / total_share).float()
    torch.testing.assert_close(
        ridge._averaged_duals(grams, targets), expected, atol=1e-4, rtol=1e-3
    )


def test_few_groups_are_each_left_out_in_turn():
    """Each speaker has a pitch of their own for each class, so a new one is a matter of chance."""
    rng = np.random.default_rng(0)
    speakers = np.arange(120) // 20
    y = np.arange(120) % 2
    pitches = rng.permutation(np.linspace(0.2, 2.4, 12)).reshape(6, 2)[speakers, y]
    x = np.sin(pitches[:, None] * np.arange(60) + rng.uniform(0, 6, (120, 1)))
    held_out = cdl.SequenceClassifier(0).fit(x, y, groups=speakers).summary_["held_out"]
    assert held_out["rows"] == 120
    assert held_out["value"] < 0.9
    assert held_out["interval"][0] < 0.35  # The speakers differ, so a new one may do far worse.

    x[y == 1] += np.linspace(0, 3, 60)
    assert cdl.SequenceClassifier(0).fit(x, y, groups=speakers).summary_["held_out"]["value"] == 1
