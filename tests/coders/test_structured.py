"""The elastic net, weights, the threshold, the group lasso and simultaneous OMP."""

import warnings
from pathlib import Path

import numpy as np
import pytest
import sklearn.decomposition
import torch
import yaml
from sklearn.linear_model import ElasticNet, MultiTaskLasso

import cdl_lightning as cdl
from cdl_lightning.dictionary.ksvd import objective
from cdl_lightning.kernels import simultaneous_torch

N_ATOMS = 24
WEIGHTS = np.linspace(0.5, 2, N_ATOMS)
GROUPS = [[0, 5, 9], [1], [2, 3, 4, 6, 7, 8], *np.arange(10, 24).reshape(-1, 2).tolist()]
CODERS = {
    "elastic net": cdl.Lasso(0.2, l2=0.3),
    "weighted": cdl.Lasso(0.2, l2=0.1, weights=WEIGHTS),
    "threshold": cdl.Threshold(0.3),
    "group lasso": cdl.GroupLasso(0.4, GROUPS),
    "simultaneous": cdl.SimultaneousOMP(3),
}
each_coder = pytest.mark.parametrize("coder", CODERS.values(), ids=CODERS)


def problem(n_rows=30, n_features=12, seed=0, is_masked=False):
    """Rows, correlated atoms of unequal lengths, and a mask."""
    rng = np.random.default_rng(seed)
    atoms = rng.standard_normal((N_ATOMS, n_features)) + rng.standard_normal(n_features)
    atoms *= rng.uniform(0.1, 0.6, (N_ATOMS, 1))
    x = rng.standard_normal((n_rows, n_features))
    return x, atoms, rng.random(x.shape) > (0.25 if is_masked else -1)


@pytest.mark.parametrize("non_negative", [False, True])
def test_the_elastic_net_is_scikit_learns_and_may_use_more_atoms_than_features(non_negative):
    x, atoms, _ = problem(n_features=6)
    codes = cdl.sparse_encode(x, atoms, cdl.Lasso(0.05, non_negative, l2=0.5))
    peer = ElasticNet(0.55 / 6, l1_ratio=1 / 11, fit_intercept=False, positive=non_negative)
    np.testing.assert_allclose(codes, peer.set_params(tol=1e-12).fit(atoms.T, x.T).coef_, atol=1e-6)
    assert (codes != 0).sum(1).max() > 6


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize(("l2", "n_free"), [(0, 0), (0.2, 0), (0, 2), (0.2, 2)])
def test_a_weighted_lasso_meets_its_conditions_of_optimality(l2, n_free, is_masked, dtype):
    x, atoms, mask = problem(is_masked=is_masked)
    weights = np.append(np.zeros(n_free), WEIGHTS[n_free:])
    coder = cdl.Lasso(0.2, l2=l2, weights=weights)
    codes = cdl.sparse_encode(
        x.astype(dtype), atoms.astype(dtype), coder, mask if is_masked else None
    )
    slopes = ((x - codes @ atoms) * mask) @ atoms.T - l2 * codes
    assert (np.abs(slopes) <= 0.2 * weights + 1e-4).all() and codes[:, :n_free].all()
    np.testing.assert_allclose(slopes * (codes != 0), 0.2 * weights * np.sign(codes), atol=1e-4)


@pytest.mark.parametrize("positive", [False, True])
def test_the_threshold_is_scikit_learns(positive):
    x, atoms, _ = problem()
    expected = sklearn.decomposition.sparse_encode(
        x, atoms, algorithm="threshold", alpha=0.7, positive=positive
    )
    np.testing.assert_allclose(cdl.sparse_encode(x, atoms, cdl.Threshold(0.7, positive)), expected)


@pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 1e-3), ("f8", 1e-7)])
@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize("n_features", [4, 12])
def test_the_group_lasso_meets_its_conditions_of_optimality(
    n_features, is_masked, dtype, tolerance
):
    x, atoms, mask = problem(n_features=n_features, is_masked=is_masked)
    atoms[5] = atoms[0]
    x[0] = 0
    coder = cdl.GroupLasso(0.4, GROUPS)
    codes = cdl.sparse_encode(
        x.astype(dtype), atoms.astype(dtype), coder, mask if is_masked else None
    )
    slopes = ((x - codes @ atoms) * mask) @ atoms.T
    assert 0.05 < (codes != 0).mean() < 0.9
    for group in GROUPS:
        norms = np.linalg.norm(codes[:, group], axis=1, keepdims=True)
        assert (np.linalg.norm(slopes[:, group], axis=1) <= 0.4 + tolerance).all()
        expected = 0.4 * codes[:, group] / np.where(norms > 0, norms, 1)
        np.testing.assert_allclose(slopes[:, group] * (norms > 0), expected, atol=tolerance)


def test_the_group_lasso_solves_a_multi_task_lasso_with_groups_in_any_form():
    x, atoms, _ = problem(n_rows=3)
    peer = MultiTaskLasso(0.8 / 12, fit_intercept=False, tol=1e-12).fit(atoms.T, x.T)
    joint_atoms = np.kron(atoms, np.eye(3))
    for groups in (3, 7 - np.arange(72) // 3, np.arange(72).reshape(-1, 3)):
        codes = cdl.sparse_encode(x.T.ravel(), joint_atoms, cdl.GroupLasso(0.8, groups))
        np.testing.assert_allclose(codes.reshape(-1, 3).T, peer.coef_, atol=1e-6)


def test_the_group_lasso_converges_in_few_sweeps_also_on_like_atoms(digits):
    x, atoms = digits[2][:20], digits[0][:128]
    with pytest.warns(cdl.ConvergenceWarning, match="max_iter=5"):
        cdl.sparse_encode(x, atoms, cdl.GroupLasso(10, 4, max_iter=5))
    with warnings.catch_warnings(action="error"):
        cdl.sparse_encode(x, atoms.astype(float), cdl.GroupLasso(10, 4, max_iter=3000))
    single, double = (cdl.sparse_encode(x, atoms.astype(t), cdl.GroupLasso(300, 4)) for t in "fd")
    np.testing.assert_array_equal(single != 0, double != 0)


@pytest.mark.parametrize("scale", [1e-25, 1e15])
def test_the_group_lasso_does_not_depend_on_the_rows_units(scale):
    x, atoms, _ = problem()
    expected = cdl.sparse_encode(x, atoms, cdl.GroupLasso(0.4, 2))
    coder = cdl.GroupLasso(0.4 * scale, 2)
    codes = cdl.sparse_encode((scale * x).astype("f4"), atoms.astype("f4"), coder)
    np.testing.assert_allclose(codes / scale, expected, atol=2e-3)


def by_exhaustion(group, atoms, mask, sparsity):
    """Each step tries every atom, and refits every signal by least squares."""

    def fit(support):
        codes = np.zeros((len(group), len(atoms)))
        for code, signal, seen in zip(codes, group, mask, strict=True):
            code[support] = np.linalg.lstsq(atoms[support][:, seen].T, signal[seen])[0]
        return codes

    def error(support):
        return (((group - fit(support) @ atoms) * mask) ** 2).sum()

    support = []
    for _ in range(sparsity):
        support = min(([*support, j] for j in range(len(atoms)) if j not in support), key=error)
    return fit(support)


@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize("n_signals", [1, 5, 100])
def test_simultaneous_omp_takes_the_atom_that_lowers_a_groups_error_most(n_signals, is_masked):
    x, atoms, mask = problem(n_rows=2 * n_signals, is_masked=is_masked)
    x, mask = x.reshape(2, n_signals, 12), mask.reshape(2, n_signals, 12)
    codes = cdl.sparse_encode(x, atoms, cdl.SimultaneousOMP(3), mask if is_masked else None)
    expected = [by_exhaustion(x[number], atoms, mask[number], 3) for number in range(2)]
    np.testing.assert_allclose(codes, expected, atol=1e-9)


@pytest.mark.parametrize(("n_groups", "scale"), [(1, 1e-25), (70, 1.0), (70, 1e25)])
def test_both_forms_of_simultaneous_omp_agree_and_stop_at_an_exact_fit(n_groups, scale):
    atoms = torch.nn.functional.normalize(torch.randn(300, 40))
    x = torch.randn(n_groups, 3, 40)
    x[0] = torch.randn(3, 2) @ atoms[[7, 9]]
    x[1:2] = 0
    codes = cdl.SimultaneousOMP(4)(scale * x, atoms).to_dense() / scale
    twin = simultaneous_torch.pursue(scale * x.flatten(0, 1), atoms, None, 3, 4).to_dense() / scale
    torch.testing.assert_close(codes, twin, atol=1e-4, rtol=1e-4)
    assert codes[:3].any(0).nonzero().flatten().tolist() == [7, 9] and not codes[3:6].any()


def test_no_chunk_divides_a_group(monkeypatch):
    x, atoms, _ = problem(n_rows=280)
    expected = cdl.sparse_encode(x.reshape(40, 7, 12), atoms, cdl.SimultaneousOMP(2))
    monkeypatch.setattr("cdl_lightning.base.tensors._CHUNK_NUMBERS", 1)
    codes = cdl.sparse_encode(x.reshape(40, 7, 12), atoms, cdl.SimultaneousOMP(2))
    np.testing.assert_allclose(codes, expected)


@each_coder
@pytest.mark.parametrize("is_masked", [False, True])
def test_the_layers_gradients_are_the_numerical_ones(coder, is_masked):
    x, atoms, mask = map(torch.tensor, problem(n_rows=4, is_masked=is_masked))
    layer = cdl.DictionaryLayer.from_atoms(atoms, coder)
    mask = mask.view(2, 2, 12) if is_masked else None

    def codes(x, weight):
        return torch.func.functional_call(layer, {"weight": weight}, (x, mask))

    inputs = (x.view(2, 2, 12).requires_grad_(), atoms.requires_grad_())
    assert torch.autograd.gradcheck(codes, inputs, fast_mode=True)


@each_coder
def test_no_rows_give_no_codes(coder):
    _, atoms, _ = problem()
    for mask in (None, np.ones(12)):
        assert cdl.sparse_encode(np.empty((0, 12)), atoms, coder, mask).shape == (0, N_ATOMS)


def test_the_penalties_are_the_written_out_ones():
    z = torch.tensor([[3.0, -4.0, 0.0, 2.0]])
    codes = cdl.Codes.from_dense(z)
    assert cdl.Lasso(0.5, l2=2, weights=[1, 2, 3, 4]).penalties(codes) == 0.5 * 19 + 29
    assert cdl.GroupLasso(0.5, 2).penalties(codes) == 0.5 * 7
    assert cdl.GroupLasso(0.5, 2).for_atoms(torch.tensor([3, 0, 1]), 4).groups == (1, 0, 0)


@each_coder
def test_learning_lowers_the_objective_and_the_model_opens(coder, planted):
    _, x = planted(600, n_atoms=N_ATOMS, n_features=12)
    objectives = []
    for n_passes in (0, 10):
        learner = cdl.DictionaryLearner(N_ATOMS, None, "reconstruct", 0, coder=coder)
        learner.set_params(max_iter=n_passes).fit(x)
        objectives.append(objective(x, None, learner.model_.atoms.float(), coder))
    assert objectives[1] < 0.95 * objectives[0]
    learner.save("model.safetensors")
    model = cdl.load("model.safetensors")
    assert model.dictionary.coder == coder
    np.testing.assert_allclose(model.encode(x).to_dense(), learner.transform(x), atol=1e-5)


@pytest.mark.parametrize("name", CODERS)
def test_a_config_trains_a_classifier_whose_checkpoint_loads(command, name):
    coder = CODERS[name]
    arguments = {key: np.array(value).tolist() for key, value in coder.get_params().items()}
    arguments |= {"alpha": 0.05} if "alpha" in arguments else {}
    described = {"class_path": f"cdl_lightning.{type(coder).__name__}", "init_args": arguments}
    recipe = {"n_atoms": N_ATOMS, "coder": described, "steps": 2, "contrast_steps": 2}
    Path("config.yaml").write_text(yaml.safe_dump({"model": recipe}))
    command("fit", "--config", "config.yaml", "--data.path", "sklearn:wine", "--out", "run")
    assert command("encode", "run", "sklearn:wine").count("\n") == 179
    module = cdl.SimCDL.load_from_checkpoint("run/final.ckpt")
    assert module.layer.coder == type(coder)(**arguments)
    assert module.model.summary["held_out"]["value"] > 0.8


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: cdl.Lasso(0.1, weights=[1, -2]), "atom 1 has -2"),
        (lambda: cdl.Lasso(0.1, weights=[1, np.nan]), "atom 1 has nan"),
        (lambda: cdl.Lasso(0.1, weights=np.ones((2, 24))), "one number for each atom"),
        (lambda: cdl.Lasso(0.1, weights=[1, 2]), "2 weights, but n_atoms=24"),
        (lambda: cdl.Lasso(0.1, l2=-1), "l2 must be"),
        (lambda: cdl.Lasso(0.1, 1.0), "give l2=1.0"),
        (lambda: cdl.Threshold(-1), "alpha must be"),
        (lambda: cdl.GroupLasso(0.1, 5), "groups of 5 do not cover"),
        (lambda: cdl.GroupLasso(0.1, [[0, 1], [2]]), "cover 3 atoms, but n_atoms=24"),
        (lambda: cdl.GroupLasso(0.1, [[0, 1], [3]]), "atom 2 is in 0"),
        (lambda: cdl.GroupLasso(0.1, [[0, 1], [1]]), "atom 1 is in 2"),
        (lambda: cdl.GroupLasso(0.1, [[0], [10**12]]), "atom 1 is in 0"),
        (lambda: cdl.GroupLasso(0.1, None), "groups must be"),
        (lambda: cdl.GroupLasso(0.1, [0.5, 1]), "whole numbers"),
        (lambda: cdl.SimultaneousOMP(13), "n_features=12"),
    ],
)
def test_bad_settings_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        cdl.DictionaryLayer(12, N_ATOMS, make())


def test_groups_of_noisy_signals_give_better_atoms_than_the_signals_alone():
    rng = np.random.default_rng(0)
    truth = rng.standard_normal((N_ATOMS, 16))
    truth /= np.linalg.norm(truth, axis=1, keepdims=True)
    supports = rng.random((300, N_ATOMS)).argsort(1)[:, :3]
    x = rng.standard_normal((300, 8, 3)) @ truth[supports] + rng.normal(0, 0.3, (300, 8, 16))
    learner = cdl.DictionaryLearner(N_ATOMS, None, "reconstruct", 0, coder=cdl.SimultaneousOMP(3))
    alone, joint = (
        np.abs(learner.fit(rows).components_ @ truth.T).max(0).mean()
        for rows in (x.reshape(-1, 16), x)
    )
    assert joint > 0.98 > alone

    learner.save("model.safetensors")
    codes = cdl.load("model.safetensors").encode(x).to_dense().numpy()
    np.testing.assert_allclose(codes, learner.transform(x))
    expected = cdl.sparse_encode(x, learner.components_, learner.coder)
    np.testing.assert_allclose(codes, expected, atol=1e-5)
    assert learner.transform(x[:5, :1].tolist()).shape == (5, 1, N_ATOMS)
    assert learner.inverse_transform(codes).shape == x.shape


@pytest.mark.parametrize("name", ["weighted", "group lasso"])
def test_a_stream_logs_the_coders_own_objective(name, trainer):
    x, atoms, _ = map(torch.tensor, problem())
    layer = cdl.DictionaryLayer.from_atoms(atoms, CODERS[name])
    expected = objective(x, None, layer.atoms.detach(), layer.coder)
    fit = trainer(max_epochs=1)
    fit.fit(cdl.OnlineKSVD(layer), iter([x]))
    assert fit.callback_metrics["train_lasso_objective"] == pytest.approx(expected)


def test_a_huge_weight_leaves_only_its_own_atom_out():
    x, atoms, _ = problem()
    weights = np.append([1e12, 0], WEIGHTS[2:])
    codes = cdl.sparse_encode(x, atoms, cdl.Lasso(0.2, weights=weights))
    expected = cdl.sparse_encode(x, atoms[1:], cdl.Lasso(0.2, weights=weights[1:]))
    np.testing.assert_allclose(codes, np.pad(expected, ((0, 0), (1, 0))), atol=1e-6)
    assert expected[:, 1:].any()


def test_the_elastic_net_gets_more_slots_when_they_run_out(monkeypatch):
    x, atoms, _ = problem(n_features=4)
    expected = cdl.sparse_encode(x, atoms, cdl.Lasso(0.05, l2=2))
    monkeypatch.setattr("cdl_lightning.kernels.lasso_cpu._FIRST_ELASTIC_SLOTS", 5)
    np.testing.assert_allclose(cdl.sparse_encode(x, atoms, cdl.Lasso(0.05, l2=2)), expected)
    assert (expected != 0).sum(1).max() > 10


def test_a_signal_has_a_gradient_on_the_whole_support_of_its_group():
    layer = cdl.DictionaryLayer.from_atoms(torch.eye(3).double(), cdl.SimultaneousOMP(2))
    x = torch.tensor([[[3.0, 2, 0], [1, 0, 0]]]).double().requires_grad_()
    assert torch.autograd.gradcheck(layer, x)


def test_a_penalty_that_empties_the_codes_gets_a_note():
    with pytest.warns(UserWarning, match="codes of the training rows are empty"):
        cdl.DictionaryLearner(8, task="reconstruct", coder=cdl.Lasso(1e4)).fit(problem()[0])
