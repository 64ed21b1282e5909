"""Each step of a detector that docs/method.md describes, against a formula or a planted case."""

import numpy as np
import pandas as pd
import pytest
import torch

import cdl_lightning as cdl
from cdl_lightning.jobs.detection import relations as relations_module
from cdl_lightning.jobs.detection.minorities import discount_minorities, one_hot_columns
from cdl_lightning.jobs.detection.relations import fit_relations, relation_inputs
from cdl_lightning.jobs.detection.stages import threshold_for
from cdl_lightning.model.body import Chunk

N_ROWS = 2000


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def related_rows(seed):
    """Six Gaussian columns, of which only the first two are related."""
    x = normal(N_ROWS, 6, seed=seed)
    x[:, 1] = x[:, 0] + 0.1 * x[:, 1]
    return x


@pytest.fixture(scope="module", params=[False, True], ids=["contaminated", "clean"])
def detector(request):
    return cdl.DictionaryDetector(novelty=request.param, random_state=0).fit(related_rows(seed=0))


def preprocessed(model, x):
    (chunk,) = model.chunks(x)
    return chunk.preprocessed[0].numpy()


# Preprocessing.


def test_a_z_score_is_clipped_by_asinh_and_sooner_in_contaminated_rows(detector):
    softness = 10 if detector.novelty else 1.5
    far_cell = preprocessed(detector.model_, np.array([[0, 0, 100.0, 0, 0, 0]]))[0, 2]
    assert far_cell == pytest.approx(softness * np.arcsinh(100 / softness), rel=0.06)


def test_distance_counts_four_times_past_the_short_side_of_a_skewed_column():
    amounts = torch.tensor(np.random.default_rng(0).exponential(size=(2000, 1)))
    preprocessor = cdl.Preprocessing(deviations=1e6).fit(amounts)
    z_scores, _ = preprocessor(torch.tensor([[-2.0], [-1.0], [10.0], [11.0]]).double())
    step_below, _, step_above = z_scores.flatten().diff()
    assert step_below / step_above == pytest.approx(4)


@pytest.fixture(scope="module")
def orders():
    """A model of orders from March and April of 2019 and 2020, and a usual order."""
    rng = np.random.default_rng(0)
    days = rng.integers(60, size=600) + rng.choice([0, 366], 600)
    frame = pd.DataFrame(
        {
            "amount": rng.standard_normal(600),
            "shop": rng.choice(["a", "b", "rare"], 600, p=[0.5, 0.49, 0.01]),
            "date": pd.Timestamp("2019-03-01") + pd.to_timedelta(days, "D"),
        }
    )
    model = cdl.DictionaryDetector(random_state=0, n_atoms=32).fit(frame).model_
    return model, frame[:1].assign(shop="a", date=pd.Timestamp("2020-03-18"))


def distance_after_change(orders, **changes):
    model, usual = orders
    changed = usual.assign(**changes)
    return np.linalg.norm(preprocessed(model, changed) - preprocessed(model, usual))


def test_a_rare_level_is_further_off_than_a_common_one(orders):
    assert distance_after_change(orders, shop="rare") > distance_after_change(orders, shop="b") + 1


def test_a_later_date_is_usual_but_an_earlier_year_is_not(orders):
    """All of these dates are Wednesdays."""
    assert distance_after_change(orders, date=pd.Timestamp("2020-11-18")) < 1
    assert distance_after_change(orders, date=pd.Timestamp("2026-03-18")) < 0.1
    assert distance_after_change(orders, date=pd.Timestamp("2015-03-18")) > 1.5


def test_images_are_scaled_in_common_and_have_no_relations():
    contrasts = np.array([1] * 32 + [10] * 32)
    images = (5 + normal(400, 64) * contrasts).reshape(400, 8, 8)
    model = cdl.DictionaryDetector(novelty=True, random_state=0, n_atoms=8).fit(images).model_
    pixels = preprocessed(model, images)[:, :64]
    assert pixels[:, 32:].std() / pixels[:, :32].std() == pytest.approx(10, rel=0.05)
    assert np.abs(pixels.mean(0)).max() < 0.01
    assert not model.head.has_relations


# The ensemble.


def test_members_are_many_and_tiny_or_few_and_large(detector):
    sizes = detector.model_.head.groups.bincount()
    if detector.novelty:
        assert sizes.tolist() == [512] * 16
    else:
        assert (len(sizes), sizes.min(), sizes.max()) == (96, 2, 8)


def test_a_member_s_score_is_its_least_residual_scaled_up_for_gaps(detector):
    model = detector.model_
    (chunk,) = model.chunks(np.array([[1, 1, np.nan, -2, np.nan, 0.5]]))
    x, mask = chunk.preprocessed
    row = x[mask]
    atoms = torch.nn.functional.normalize(model.atoms[model.head.groups == 1][:, mask[0]].double())
    least_residual = (row - (atoms @ row)[:, None] * atoms).norm(dim=1).min()
    score = model.head.member_scores(model, chunk)[0, 1]
    assert score.item() == pytest.approx(least_residual.item() * (6 / 4) ** 0.5, rel=1e-4)


def test_trimming_keeps_the_atoms_off_scattered_outliers():
    x = 0.1 * normal(600, 8)
    x[::5] *= 100
    model = cdl.DictionaryDetector(random_state=0).fit(x).model_
    is_off_the_bulk = model.atoms[:, :8].norm(dim=1) > 0.3
    assert is_off_the_bulk.double().mean() < 0.1


def test_a_contaminated_detector_flags_just_the_asked_share_of_its_own_rows():
    for seed in range(3):
        x = normal(1000, 3, seed=seed)
        labels = cdl.DictionaryDetector(0.1, random_state=seed).fit_predict(x)
        assert (labels == -1).sum() == 100


def test_the_threshold_lies_below_a_few_tied_scores_and_above_many():
    scores = np.repeat([1.0, 2.0, 4.0], [800, 188, 12])
    assert threshold_for(scores, contamination=0.01) == 3  # The 12 scores of 4 are flagged.
    assert threshold_for(scores, contamination=0.05) == pytest.approx(2.2)  # Those of 2 are not.


# Reasons.


def test_a_reason_names_at_most_three_columns(detector):
    (explanation,) = detector.explain(np.full((1, 6), 9.0))
    assert len(explanation) == 3


def test_a_broken_relation_is_one_cell_s_fault_and_the_relation_predicts_it(detector):
    row = np.array([[1.5, -1.0, 0, 0, 0, 0]])
    assert detector.feature_shares(row).max() == 1
    ((fault,),) = detector.explain(row)
    partner = {"column 0": -1.0, "column 1": 1.5}[fault.column]
    assert fault.expected == pytest.approx(partner, abs=0.15)


# Relations.


def fitted_relations(x, sources=None, **settings):
    if sources is None:
        sources = range(x.shape[1])
    rng = np.random.default_rng(0)
    return fit_relations(torch.tensor(x), torch.tensor(sources), rng, **settings).relations


def test_relations_take_z_scores_clipped_at_four_and_no_constant():
    x = torch.tensor([[-9.0, 0.0, 2.0, 9.0, 3.0]])
    inputs = relation_inputs((x, x != 0), sources=torch.arange(4))
    np.testing.assert_array_equal(inputs, [[-4, np.nan, 2, 4]])


def test_a_category_s_indicators_do_not_predict_each_other():
    levels = np.random.default_rng(0).integers(3, size=1000)
    x = np.column_stack([np.eye(3)[levels], normal(1000)])
    relations = fitted_relations(x, sources=[0, 0, 0, 1], n_components=1)
    errors = relations.errors(torch.tensor([[1.0, 0, 0, 0]]))
    np.testing.assert_allclose(errors[0, :3], [2 / 3, -1 / 3, -1 / 3], atol=0.06)


def test_local_gaussians_follow_a_bent_relation():
    x = normal(4000, 2)
    x[:, 1] = np.abs(x[:, 0]) + 0.05 * x[:, 1]
    errors = fitted_relations(x).errors(torch.tensor([[-1.5, 1.5], [0, 0], [1.5, 1.5]]))
    assert errors[:, 1].abs().max() < 0.25


def test_the_gaussians_lie_at_the_centres_of_clusters():
    x = normal(2000, 3)
    x[::2, 0] += 12
    centres = fitted_relations(x, n_components=2).centres
    assert (centres[..., 0].sort().values - torch.tensor([0, 12])).abs().max() < 0.25


def test_a_covariance_is_shrunk_to_the_pooled_one_and_has_some_of_that_between_clusters():
    clusters = [3 * normal(8, 2) + [40, 20], normal(32, 2, seed=1)]
    x = torch.tensor(np.vstack(clusters))[None]
    weights = torch.ones(1, 40).double()
    k_means = relations_module._k_means(x, weights, centres=x[:, [0, -1]])
    covariances = relations_module._covariances(x, weights, k_means)

    scatters = [len(rows) * np.cov(rows.T, bias=True) for rows in clusters]
    pooled = sum(scatters) / 40
    between = np.cov(x[0].T, bias=True) - pooled
    expected = (scatters[0] + 12 * pooled) / (8 + 12) + 0.15 * between
    np.testing.assert_allclose(covariances[0, 0], expected, rtol=1e-4)


def test_the_second_fit_leaves_out_rows_that_break_the_relation():
    x = related_rows(seed=0)[:, :2]
    x[:40] = [2, -2]
    errors = fitted_relations(x, n_components=1).errors(torch.tensor([[2.0, 2.0]]))
    assert errors.abs().max() < 0.08


def test_a_usual_error_is_the_95th_percentile_and_larger_for_a_column_with_no_relation():
    usual_errors = fitted_relations(related_rows(seed=0), n_components=1).usual_errors
    assert usual_errors[1] == pytest.approx(1.96 * 0.1 + 0.2, rel=0.08)
    assert usual_errors[2] == pytest.approx((1.96 + 0.2) / 0.1**0.5, rel=0.08)


def test_the_training_rows_errors_are_as_large_as_those_of_new_rows():
    x, new = torch.tensor(normal(2, 200, 45))
    sources = torch.arange(45)
    relations, worst_errors = fit_relations(x, sources, np.random.default_rng(0))
    new_errors = relations.relative_errors(new, sources).amax(1)
    assert np.median(worst_errors) == pytest.approx(np.median(new_errors), rel=0.1)


def test_relation_scores_spread_as_the_ensemble_s_do_but_lie_lower(detector):
    model = detector.model_
    x = torch.tensor(related_rows(seed=1))
    chunk = Chunk(x, model.preprocess(x))
    ensemble_scores = model.head.member_scores(model, chunk).mean(1)
    relation_scores = model.head._relation_scores(model, chunk.preprocessed).amax(1)

    median, high = np.quantile(ensemble_scores, [0.5, 0.9])
    shifts = [median, high] - np.quantile(relation_scores, [0.5, 0.9])
    handicap = 4 if detector.novelty else 0.65
    np.testing.assert_allclose(shifts / (high - median), handicap, rtol=0.1, atol=0.15)


@pytest.mark.parametrize(
    ("shape", "has_relations"),
    [
        ((100, 25), True),
        ((99, 2), False),
        ((100, 1), False),
        ((100, 26), False),
        ((1100, 257), False),
    ],
)
def test_relations_need_two_columns_and_enough_rows(shape, has_relations):
    assert fitted_relations(normal(*shape)).has_relations == has_relations


# Large minorities.


def minority(n_members, n_far, n_rows=4000):
    """A column that is 1 in the first rows, and scores that are highest in the first ``n_far``."""
    raw = (np.arange(n_rows) < n_members).astype(float)[:, None]
    scores = 1 + np.random.default_rng(0).random(n_rows)
    scores[:n_far] += 5
    scores[n_far:n_members] = 0.5
    return raw, scores


@pytest.mark.parametrize(("n_members", "quota"), [(240, 50), (800, 96)])
def test_a_minority_keeps_a_quarter_of_the_alarms_or_2_4_times_its_share(n_members, quota):
    raw, scores = minority(n_members, n_far=n_members)
    discounts, lowered = discount_minorities(raw, [0], scores, contamination=0.05)
    assert [discount.mode for discount in discounts] == [(0, 1, 1)]
    flagged = np.argsort(-lowered)[:200]
    assert (flagged < n_members).sum() == pytest.approx(quota, abs=1)


@pytest.mark.parametrize(
    ("n_members", "n_far", "n_rows", "contamination"),
    [
        pytest.param(240, 55, 4000, 0.05, id="hardly over its quota"),
        pytest.param(160, 160, 4000, 0.05, id="fewer rows than are to be flagged"),
        pytest.param(36, 36, 4000, 0.005, id="under a hundredth of the rows"),
        pytest.param(20, 20, 180, 0.05, id="fewer than ten alarms"),
    ],
)
def test_a_minority_gets_no_discount(n_members, n_far, n_rows, contamination):
    raw, scores = minority(n_members, n_far, n_rows)
    assert discount_minorities(raw, [0], scores, contamination).discounts == []


def test_each_of_two_minorities_gets_a_discount():
    raw, scores = minority(n_members=600, n_far=600)
    raw[:300] = 2
    discounts, _ = discount_minorities(raw, [0], scores, contamination=0.05)
    assert {discount.mode for discount in discounts} == {(0, 1, 1), (0, 2, 2)}


def test_one_hot_blocks_are_categories_but_a_lone_flag_is_not():
    rng = np.random.default_rng(0)
    three = np.eye(3)[rng.integers(3, size=200)]
    two = np.eye(2)[rng.integers(2, size=200)]
    flag = rng.random(200) < 0.1
    raw = np.column_stack([rng.random(200), flag, three, two, flag])
    assert list(one_hot_columns(raw)) == [2, 3, 4, 5, 6]


def test_a_tight_group_of_anomalies_is_left_out_of_the_final_bags():
    x = np.random.default_rng(0).standard_normal((2000, 6))
    x[:300] = 0.3 * x[:300] + 5
    detector = cdl.DictionaryDetector(random_state=0).fit(x)
    atoms = detector.model_.atoms[:, :-1] / detector.model_.atoms[:, -1:]
    group, _ = detector.model_.preprocess(torch.from_numpy(x[:300]))
    centre = (group[:, :-1] / group[:, -1:]).mean(0)
    is_near_group = (atoms - centre).norm(dim=1) < 0.3 * centre.norm()
    assert is_near_group.double().mean() < 0.04


def test_a_clean_detector_takes_the_power_mean_of_its_members():
    x = np.random.default_rng(0).standard_normal((300, 1))
    model = cdl.DictionaryDetector(novelty=True, random_state=0).fit(x[:200]).model_
    (chunk,) = model.chunks(x[200:])
    expected = model.head.member_scores(model, chunk).pow(-4).mean(1).pow(-1 / 4)
    np.testing.assert_allclose(model.anomaly_score(x[200:]), expected, rtol=1e-6)
