"""Learning from complex rows, and the models that come of it."""

import numpy as np
import pytest
import torch
from scipy import sparse

import cdl_lightning as cdl
from cdl_lightning.dictionary.moves import Splitting, move_atoms
from cdl_lightning.dictionary.update import CodedRows, update_atoms
from cdl_lightning.report.figures import atoms_figure

# Torch and NumPy only warn when they drop an imaginary part.
pytestmark = pytest.mark.filterwarnings("error:Casting complex values")


def gaussian(rng, *shape):
    return rng.standard_normal(shape) + 1j * rng.standard_normal(shape)


def unit(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def planted(n_atoms=50, n_rows=1500):
    """Rows of three atoms each at 20 dB, and those atoms."""
    rng = np.random.default_rng(0)
    atoms = unit(gaussian(rng, n_atoms, 20))
    supports = rng.random((n_rows, n_atoms)).argsort(1)[:, :3]
    x = np.einsum("rs,rsf->rf", gaussian(rng, n_rows, 3), atoms[supports])
    return x + 0.1 * x.std() * gaussian(rng, *x.shape) / np.sqrt(2), atoms


def best_cosines(true_atoms, atoms):
    return np.abs(true_atoms @ np.asarray(atoms).conj().T).max(1)


def relative_error(estimate, x):
    return np.linalg.norm(estimate - x) / np.linalg.norm(x)


def new_learner(**settings):
    defaults = {"n_atoms": 50, "sparsity": 3, "task": "reconstruct", "random_state": 0}
    return cdl.DictionaryLearner(**defaults | settings)


X, ATOMS = planted()


@pytest.fixture(scope="module")
def learner():
    return new_learner().fit(X)


def test_planted_atoms_are_recovered(learner):
    assert learner.components_.dtype == np.complex128
    assert best_cosines(ATOMS, learner.components_).min() > 0.99
    codes = learner.transform(X)
    assert relative_error(codes @ learner.components_, X) < 0.11
    np.testing.assert_allclose(
        learner.inverse_transform(codes), codes @ learner.components_, atol=1e-5
    )


def test_the_scores_count_both_parts(learner):
    error = relative_error(learner.inverse_transform(learner.transform(X)), X)
    assert learner.model_.evaluate(X)["reconstruction_error"] == pytest.approx(error)
    held_out = learner.summary_["held_out"]
    assert held_out["value"] == pytest.approx(error, abs=0.02)
    singular_values = np.linalg.svd(X, compute_uv=False)
    pca_error = np.linalg.norm(singular_values[3:]) / np.linalg.norm(singular_values)
    assert held_out["baseline_value"] == pytest.approx(pca_error, abs=0.03)


def test_real_rows_and_single_precision(learner):
    np.testing.assert_array_equal(learner.transform(X.real), learner.transform(X.real + 0j))
    for x in (X.astype("c8"), X.real.astype("f4")):
        codes = learner.transform(x)
        assert codes.dtype == learner.inverse_transform(codes).dtype == np.complex64
    ones = np.ones((1, 50))
    np.testing.assert_allclose(learner.inverse_transform(ones), ones @ learner.components_, 1e-5)


def test_nan_in_either_part_is_a_missing_entry():
    x = X.copy()
    is_missing = np.random.default_rng(1).random(x.shape) < 0.1
    x[is_missing] = complex(np.nan, 100)
    model = new_learner().fit(x).model_
    assert (best_cosines(ATOMS, model.atoms) > 0.99).mean() > 0.95
    assert relative_error(model.decode(model.encode(x))[is_missing], X[is_missing]) < 0.25


def test_the_update_solves_the_normal_equations():
    """Two steps of conjugate gradients are exact for one column of two atoms, so for rank one."""
    rng = np.random.default_rng(2)
    atoms = unit(gaussian(rng, 2, 5))
    x = gaussian(rng, 30, 2) @ atoms + 0.3 * gaussian(rng, 30, 1) @ gaussian(rng, 1, 5)
    rows = CodedRows.of(torch.from_numpy(x), None, torch.from_numpy(atoms), cdl.OMP(2))
    expected = np.linalg.lstsq(rows.codes.to_dense().numpy(), x, rcond=None)[0]
    updated = update_atoms(torch.from_numpy(atoms), rows, torch.zeros(2, dtype=torch.float64))
    np.testing.assert_allclose(updated, unit(expected), atol=1e-10)


@pytest.mark.parametrize("seed", range(3))
def test_a_split_finds_the_phase_of_its_direction(seed):
    rng = np.random.default_rng(seed)
    middle, direction, unused = np.linalg.qr(gaussian(rng, 6, 3))[0].T
    true_atoms = unit(np.stack([middle + 0.4 * direction, middle - 0.4 * direction]))
    x = torch.from_numpy(gaussian(rng, 200, 1) * true_atoms[np.arange(200) % 2])
    atoms = torch.from_numpy(np.stack([middle, unused]))
    rows = CodedRows.of(x, None, atoms, cdl.OMP(1))
    splitting = Splitting(rows.energies, torch.Generator().manual_seed(0))
    moves = move_atoms(atoms, rows, torch.tensor([False, True]), splitting)
    assert best_cosines(true_atoms, moves.atoms).min() > 0.9999


def test_partial_fit_improves_a_start():
    start = unit(ATOMS + 0.1 * gaussian(np.random.default_rng(3), *ATOMS.shape))
    stream = new_learner(dict_init=start)
    for _ in range(6):
        stream.partial_fit(X)
    assert best_cosines(ATOMS, stream.components_).min() > 0.99


@pytest.mark.parametrize(
    "coder", [cdl.MatchingPursuit(3), cdl.OMP(3, tolerance=0.1), cdl.SimultaneousOMP(3)]
)
def test_other_greedy_coders_learn_from_a_real_start(coder):
    x, _ = planted(n_atoms=8, n_rows=200)
    x = np.stack([x, 2j * x], axis=1) if coder.takes_groups else x
    start = np.eye(8, 20)
    fitted = new_learner(n_atoms=8, sparsity=None, coder=coder, dict_init=start, max_iter=15).fit(x)
    assert relative_error(fitted.inverse_transform(fitted.transform(x)), x) < 0.4


def test_few_rows_become_the_atoms():
    x = np.tile(X[:5], (2, 1))
    fitted = new_learner(sparse_output=True).fit(sparse.csr_matrix(x))
    assert relative_error(fitted.inverse_transform(fitted.transform(x)), x) < 1e-5


def test_new_components_are_followed():
    fitted = new_learner(max_iter=0).fit(X)
    fitted.components_ = ATOMS
    np.testing.assert_allclose(fitted.transform(X), cdl.sparse_encode(X, ATOMS, cdl.OMP(3)))


def test_a_model_file_keeps_complex_atoms(learner, tmp_path):
    in_double = cdl.Model.of_layer(cdl.DictionaryLayer.from_atoms(ATOMS))
    for model in (learner.model_, in_double):
        cdl.save(model, tmp_path / "model.safetensors")
        loaded = cdl.load(tmp_path / "model.safetensors")
        assert torch.equal(loaded.layer.weight, model.layer.weight)
        codes = loaded.encode(X)
        assert torch.equal(codes.values, model.encode(X).values)
        expected = codes.to_dense().numpy() @ model.atoms.numpy()
        for form in (codes, codes.to_dense(), codes.to_csr()):
            np.testing.assert_allclose(loaded.decode(form), expected)


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"task": "features"}, "task='features'"),
        ({"steps": 5}, "pretraining"),
        ({"positive_dict": True}, "positive_dict"),
        ({"coder": cdl.Lasso(0.1), "sparsity": None}, "Lasso"),
    ],
)
def test_other_settings_refuse_by_name(settings, name):
    with pytest.raises(ValueError, match=name):
        new_learner(**settings).fit(X)


def test_other_parts_refuse_by_name(learner, tmp_path):
    model = learner.model_
    codes = model.encode(X)
    calls = {
        "SimCDL": lambda: cdl.SimCDL(model.layer),
        "OnlineKSVD": lambda: cdl.OnlineKSVD(model.layer),
        "SparseIndex": lambda: cdl.SparseIndex.from_model(model),
        "export_sae": lambda: cdl.export_sae(model, tmp_path),
        "NT-Xent": lambda: cdl.nt_xent(codes, codes),
        "figure of atoms": lambda: atoms_figure(model),
        "from real rows": lambda: new_learner(dict_init=ATOMS).fit(X.real),
    }
    for name, call in calls.items():
        with pytest.raises(ValueError, match=f"{name} takes only real numbers"):
            call()


def test_a_real_model_drops_no_imaginary_part(learner):
    model = cdl.Model.of_layer(cdl.DictionaryLayer.from_atoms(ATOMS.real))
    with pytest.raises(ValueError, match="real numbers"):
        model.encode(X)
    codes = learner.model_.encode(X)
    for form in (codes, codes.to_dense(), codes.to_csr()):
        with pytest.raises(ValueError, match="real numbers"):
            model.decode(form)
