"""The task "reconstruct" finds the true atoms, keeps a good start, and follows its attributes."""

import numpy as np
import pytest
import torch
from sklearn.decomposition import NMF
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import normalize

import cdl_lightning as cdl
from cdl_lightning.data.rows import Rows


def learner(n_atoms=None, sparsity=None, seed=0, **settings):
    return cdl.DictionaryLearner(n_atoms, sparsity, "reconstruct", seed, **settings)


def share_found(truth, atoms):
    return (np.abs(np.asarray(truth) @ np.asarray(atoms).T).max(1) > 0.99).mean()


def error(fitted, x):
    return np.linalg.norm(x - fitted.transform(x) @ fitted.components_) / np.linalg.norm(x)


@pytest.mark.parametrize("max_iter", [None, 40])
@pytest.mark.parametrize("noise", [0, 0.04, 0.12])
def test_the_planted_atoms_are_found(planted, noise, max_iter):
    shares = []
    for seed in range(4):
        truth, x = planted(1500, noise=noise, seed=seed)
        fitted = learner(50, 3, seed, max_iter=max_iter).fit(x.numpy())
        shares.append(share_found(truth, fitted.components_))
    assert np.mean(shares) >= 0.97


def test_atoms_in_close_pairs_are_told_apart():
    """This needs the growing sparsity, as well as the moves."""
    rng = np.random.default_rng(0)
    first = normalize(rng.standard_normal((64, 64)))
    truth = np.vstack([first, normalize(first + 0.48 * normalize(rng.standard_normal((64, 64))))])
    support = rng.random((6000, 128)).argsort(1)[:, :6]
    x = np.einsum("rs,rsf->rf", rng.standard_normal((6000, 6)), truth[support])
    x += 0.03 * rng.standard_normal(x.shape)
    assert share_found(truth, learner(128, 6).fit(x.astype("f")).components_) >= 0.97


def test_a_given_start_leaves_its_local_minimum(planted):
    truth, x = planted(1500)
    start = truth.clone()
    start[0] = truth[2] + 0.03 * torch.randn(20)
    start[1] = truth[0] + truth[1] * (truth[0] @ truth[1]).sign()
    assert share_found(truth, learner(None, 3, dict_init=start).fit(x.numpy()).components_) == 1


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
@pytest.mark.parametrize("flaw", ["missing", "wild row", "repeats", "zero rows", "useless column"])
def test_flawed_rows_still_give_the_atoms(planted, flaw, method):
    truth, x = planted(1500 if method == "fit" else 60_000)
    x = {
        "missing": x.masked_fill(torch.rand(x.shape) < 0.05, torch.nan),
        "wild row": torch.cat([1e8 * torch.randn(1, 20), x]),
        "repeats": torch.cat([x, x[:300]]),
        "zero rows": torch.stack([x, 0 * x], 1).flatten(0, 1),
        "useless column": torch.cat([x, 0.04 * torch.randn(len(x), 1)], 1),
    }[flaw]
    atoms = getattr(learner(50, 3), method)(x.numpy()).components_
    assert share_found(truth, atoms[:, :20]) >= 0.94


def spectra():
    """Five pure rows and their mixtures."""
    pure = normalize(np.exp(-(((np.arange(60) - np.arange(10, 60, 10)[:, None]) / 6) ** 2)))
    return pure, np.vstack([np.random.default_rng(0).dirichlet(np.ones(5), 2000) @ pure, pure])


def test_atoms_that_equal_rows_are_not_bent():
    pure, x = spectra()
    np.testing.assert_allclose(learner(None, 5, dict_init=pure).fit(x).components_, pure, atol=1e-4)


def test_k_svd_blends_only_for_a_classifier(trainer):
    pure, x = spectra()
    for stages, is_blended in (((), False), ((cdl.AtomAssignment(),), True)):
        module = cdl.SimCDL(cdl.DictionaryLayer.from_atoms(pure, cdl.OMP(5)))
        rows = np.vstack([x, pure, pure])
        data = cdl.VectorDataModule(
            rows, rows.argmax(1) > 30, preprocessing=cdl.Preprocessing(), val_fraction=0.0
        )
        trainer(cdl.KSVDRefinement(2), *stages, max_epochs=0).fit(module, data)
        assert (np.abs(module.model.atoms.numpy() - pure).max() > 0.01) == is_blended


@pytest.mark.parametrize(("method", "n_rows"), [("fit", 20), ("partial_fit", 1)])
def test_a_few_rows_refine_a_given_start(planted, method, n_rows):
    truth, x = planted(500, n_atoms=32, n_features=40, noise=0.01)
    fitted = getattr(learner(None, 3, dict_init=truth), method)(x[:n_rows].numpy())
    assert share_found(truth, fitted.components_) == 1 and error(fitted, x.numpy()) < 0.05
    assert not np.allclose(fitted.components_, truth, atol=1e-5)


@pytest.mark.parametrize("repeats", [1, 30])
@pytest.mark.parametrize("max_iter", [None, 3])
def test_an_atom_for_each_row_leaves_no_error(repeats, max_iter):
    x = np.random.default_rng(0).standard_normal((10, 30))
    assert error(learner(12, 3, max_iter=max_iter).fit(np.tile(x, (repeats, 1))), x) < 1e-5


def test_a_non_negative_factorisation_converges(digits):
    x = digits[0][:400]
    coder = cdl.OMP(12, non_negative=True)
    fits = [learner(12, None, seed, coder=coder, positive_dict=True).fit(x) for seed in range(3)]
    reached = np.mean([error(fitted, x) for fitted in fits])
    limit = np.mean([error(fitted.set_params(max_iter=300).fit(x), x) for fitted in fits])
    peer = NMF(12, max_iter=2000).fit(x).reconstruction_err_ / np.linalg.norm(x)
    assert reached < 1.005 * limit and reached < 1.03 * peer


@pytest.mark.parametrize("settings", [{"max_iter": 0}, {"max_iter": 0, "steps": 3}])
def test_positive_atoms_have_no_negative_entry_even_with_no_pass(settings):
    x = np.random.default_rng(0).standard_normal((100, 8))
    assert learner(6, 2, positive_dict=True, **settings).fit(x).components_.min() >= 0


def test_new_atoms_and_a_new_coder_apply_after_a_fit(digits):
    x = digits[0][:200]
    fitted = learner(20, 4, max_iter=1).fit(x)
    assert (fitted.set_params(sparsity=1).transform(x) != 0).sum(1).max() == 1
    fitted.components_ = np.eye(64)
    np.testing.assert_allclose(fitted.transform(x).max(1), x.max(1))
    assert len(fitted.get_feature_names_out()) == 64
    fitted.components_ *= -1
    fitted.set_params(sparsity=None, coder=cdl.Lasso(3.0)).transform(x)
    fitted.set_params(coder__alpha=2.0).save("model.safetensors")
    codes = cdl.load("model.safetensors").encode(x).to_dense()
    np.testing.assert_allclose(codes, -(x - 2).clip(0), atol=1e-6)
    for atoms, message in ((2 * np.eye(64), "unit length"), (np.eye(5), "64 columns")):
        fitted.components_ = atoms
        with pytest.raises(ValueError, match=message):
            fitted.transform(x)


def test_other_estimators_refuse_new_atoms(wine):
    detector = cdl.DictionaryDetector(random_state=0).fit(wine[0])
    with pytest.raises(ValueError, match="read-only"):
        detector.components_[0] = 0
    detector.components_ = -detector.components_
    with pytest.raises(ValueError, match="components_ was replaced"):
        detector.predict(wine[2])


def test_a_grid_search_reaches_into_the_coder(digits):
    coder = cdl.Lasso(1.0)
    pipeline = make_pipeline(learner(20, coder=coder, max_iter=1), RidgeClassifier())
    grid = {"dictionarylearner__coder__alpha": [1e4, 3.0]}
    search = GridSearchCV(pipeline, grid, cv=2).fit(digits[0][:300], digits[1][:300])
    assert search.best_estimator_[0].model_.dictionary.coder == cdl.Lasso(3.0)
    assert coder.alpha == 1
    for settings, message in (({"alpha": -1}, "positive"), ({"beta": 1}, "no setting 'beta'")):
        with pytest.raises(ValueError, match=message):
            coder.set_params(**settings)


def test_a_mask_of_weights_is_refused():
    fitted = learner(2, 1, max_iter=0).fit(np.eye(3))
    x = np.ones((1, 3))
    for coding in (fitted.model_, fitted.model_.layer):
        assert coding.encode(x, mask=[[1, 0, 1.0]]).values.shape == (1, 1)
        with pytest.raises(ValueError, match=r"mask holds 0\.5"):
            coding.encode(x, mask=[[1, 0.5, 0.01]])


def test_fewer_rows_than_atoms_keep_a_given_start_at_a_large_sparsity(planted):
    truth, x = planted(100, n_atoms=128, n_features=200, sparsity=16, noise=0.01)
    assert share_found(truth, learner(None, 16, dict_init=truth).fit(x.numpy()).components_) == 1


def test_a_wild_row_in_a_small_first_call_does_not_freeze_the_atoms(planted):
    truth, x = planted(30_000)
    x[5] *= 1e6
    fitted = learner(50, 3)
    for part in x.split(250):
        fitted.partial_fit(part.numpy())
    assert share_found(truth, fitted.components_) >= 0.9


def test_a_stretch_of_padding_does_not_wipe_out_the_atoms(planted):
    truth, x = planted(1500)
    fitted = learner(None, 3, dict_init=truth)
    for _ in range(60):
        fitted.partial_fit(x[:1].repeat(250, 1).numpy())
    assert share_found(truth, fitted.components_) >= 0.94


def test_a_stream_finds_a_place_for_an_unused_atom(planted):
    truth, x = planted(2400, noise=0.01)
    start = torch.nn.functional.pad(truth, (0, 1))
    start[0] = torch.eye(21)[20]
    fitted = learner(None, 3, dict_init=start).partial_fit(
        torch.nn.functional.pad(x, (0, 1)).numpy()
    )
    assert np.abs(fitted.components_[:, 20]).max() < 0.1


@pytest.mark.parametrize(
    "estimator", [cdl.DictionaryClusterer(3), cdl.DictionaryLearner(64)], ids=repr
)
@pytest.mark.filterwarnings("ignore:The rows have no clear clusters")
def test_unused_atoms_of_other_tasks_do_not_become_rows(estimator):
    rng = np.random.default_rng(0)
    x = 3 * rng.standard_normal((3, 200))[np.arange(300) % 3] + rng.standard_normal((300, 200))
    model = estimator.set_params(random_state=0).fit(x).model_
    rows = normalize(model.preprocessor(torch.tensor(x))[0])
    assert np.abs(rows @ model.atoms.numpy().T).max() < 0.999


def test_partial_fit_keeps_its_memory_with_a_coder_of_the_user_s(planted):
    class Own(cdl.Coder):
        def __call__(self, signals, atoms, mask):
            return cdl.OMP(3)(signals, atoms, mask)

    truth, x = planted(900)
    own = learner(coder=Own(), dict_init=truth)
    built_in = learner(coder=cdl.OMP(3), dict_init=truth)
    for part in x.split(300):
        own.partial_fit(part.numpy())
        built_in.partial_fit(part.numpy())
    np.testing.assert_array_equal(own.components_, built_in.components_)


def test_partial_fit_reads_one_batch_at_a_time(planted, monkeypatch):
    x = planted(5000)[1].numpy()
    fitted = learner(50, 3).partial_fit(x[:100])
    sizes = []
    load = Rows.load
    monkeypatch.setattr(Rows, "load", lambda rows: sizes.append(len(rows)) or load(rows))
    fitted.partial_fit(x)
    assert sizes == [1250] * 4
