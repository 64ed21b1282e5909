"""``export_sae``, checked by a written-out twin of SAELens, and by SAELens if installed."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from sklearn.datasets import load_digits
from sklearn.exceptions import NotFittedError

import cdl_lightning as cdl
from cdl_lightning.base.tensors import unit_rows
from cdl_lightning.data.preprocessing import Preprocessor
from cdl_lightning.data.preprocessing.steps import Compress, Standardise, UnitLength
from cdl_lightning.dictionary.minibatch import StreamLearner, start_from_rows

N_FEATURES = 64
N_ATOMS = 256
SPARSITY = 8
NON_NEGATIVE = cdl.OMP(SPARSITY, non_negative=True)
MEAN = torch.linspace(-5, 5, N_FEATURES).double()
CENTRING = (Standardise(MEAN),)


class Twin:
    """What SAELens 6's ``MatchingPursuitSAE`` computes, from the two files alone."""

    def __init__(self, folder):
        self.config = json.loads(Path(folder, "cfg.json").read_text())
        weights = safetensors.torch.load_file(Path(folder, "sae_weights.safetensors"))
        assert self.config["architecture"] == "matching_pursuit"
        assert self.config["apply_b_dec_to_input"]
        assert not self.config["residual_threshold"]
        assert not self.config["stop_on_duplicate_support"]
        assert weights.keys() == {"W_dec", "b_dec"}
        self.W_dec = weights["W_dec"]
        self.b_dec = weights["b_dec"]
        assert self.W_dec.shape == (self.config["d_sae"], self.config["d_in"])

    def encode(self, x):
        residual = x - self.b_dec
        latents = torch.zeros(len(x), len(self.W_dec))
        for _ in range(self.config["max_iterations"]):
            values, indices = (residual @ self.W_dec.T).relu().max(1, keepdim=True)
            latents.scatter_add_(1, indices, values)
            residual = residual - values * self.W_dec[indices[:, 0]]
        return latents

    def decode(self, latents):
        return latents @ self.W_dec + self.b_dec


@pytest.fixture(params=["twin", "SAELens"])
def load_sae(request):
    if request.param == "twin":
        return Twin
    return pytest.importorskip("sae_lens").SAE.load_from_disk


@pytest.fixture(scope="module")
def centred_rows():
    rows = torch.tensor(load_digits().data).float()
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
    return (rows - rows.mean(0))[order]


@pytest.fixture
def x(centred_rows):
    return centred_rows[:400] + MEAN.float()


@pytest.fixture(scope="module")
def atoms(centred_rows):
    rows = centred_rows[400:]
    start = start_from_rows(torch.zeros(N_ATOMS, N_FEATURES), rows)
    return StreamLearner(NON_NEGATIVE, batch_size=400).learn(start, rows)[0]


def model_of(atoms, coder=NON_NEGATIVE, steps=CENTRING):
    model = cdl.Model.of_layer(cdl.DictionaryLayer.from_atoms(atoms, coder))
    return replace(model, preprocessor=Preprocessor(steps, N_FEATURES))


def unexplained(x, estimate):
    return float((x - torch.as_tensor(estimate)).square().sum() / (x - x.mean(0)).square().sum())


@torch.no_grad()
def unexplained_in(sae, x):
    return unexplained(x, sae.decode(sae.encode(x)))


@pytest.mark.parametrize(
    "coder", [NON_NEGATIVE, cdl.OMP(8), cdl.ShortlistOMP(8), cdl.MatchingPursuit(8), cdl.Lasso(3.0)]
)
def test_the_reported_errors_are_those_of_the_folder(atoms, x, coder, load_sae, capsys):
    model = model_of(atoms, coder)
    export = cdl.export_sae(model, "sae", x.view(20, 20, -1))
    sae = load_sae("sae")

    ours = unexplained(x, model.decode(model.encode(x)))
    theirs = unexplained_in(sae, x)
    assert export.is_measured
    assert export.unexplained_variance == pytest.approx(ours, rel=1e-3)
    assert export.sae_unexplained_variance == pytest.approx(theirs, rel=1e-3)
    assert export.error_ratio == pytest.approx(theirs / ours, rel=1e-3)
    assert f"{export.error_ratio:.2f} times" in capsys.readouterr().out
    assert sae.encode(x).count_nonzero(dim=1).max() <= export.max_active
    mean_sparsity = float(model.encode(x).values.count_nonzero() / len(x))
    assert export.max_active == pytest.approx(mean_sparsity, abs=0.5)


def test_with_no_rows_the_decoder_is_nearly_as_good_and_better_than_unit_atoms(atoms, x, capsys):
    cdl.save(model_of(atoms), "model.safetensors")
    model = cdl.load("model.safetensors")
    estimated = cdl.export_sae(model, "sae")
    assert not estimated.is_measured and estimated.unexplained_variance is None
    assert "estimate" in capsys.readouterr().out

    measured = cdl.export_sae(model, "measured", x, verbose=False)
    assert not capsys.readouterr().out
    sae = Twin("sae")
    error = unexplained_in(sae, x)
    assert error < 1.02 * measured.sae_unexplained_variance
    sae.W_dec = atoms
    assert error < 0.97 * unexplained_in(sae, x)


def test_latent_i_is_atom_i_and_a_signed_coder_adds_their_negatives(atoms):
    cdl.export_sae(model_of(atoms), "positive")
    cdl.export_sae(model_of(atoms, cdl.OMP(8)), "signed")
    torch.testing.assert_close(unit_rows(Twin("positive").W_dec), atoms)
    torch.testing.assert_close(unit_rows(Twin("signed").W_dec), torch.cat([atoms, -atoms]))
    torch.testing.assert_close(Twin("signed").b_dec, MEAN.float())


def test_orthogonal_atoms_lose_nothing(x, load_sae):
    model = model_of(torch.eye(N_FEATURES), cdl.OMP(N_FEATURES), steps=())
    assert cdl.export_sae(model, "sae").error_ratio == pytest.approx(1, abs=0.01)
    assert unexplained_in(load_sae("sae"), x) < 1e-10


@pytest.mark.parametrize(
    "steps",
    [
        (Standardise(MEAN, torch.full((N_FEATURES,), 7.0)),),
        (Standardise(MEAN), UnitLength()),
    ],
)
def test_steps_that_scale_whole_rows_change_nothing(atoms, x, steps):
    plain = cdl.export_sae(model_of(atoms), "plain", x)
    scaled = cdl.export_sae(model_of(atoms, steps=steps), "scaled", x)
    assert scaled.unexplained_variance == pytest.approx(plain.unexplained_variance)
    assert scaled.error_ratio == pytest.approx(plain.error_ratio)


@pytest.mark.parametrize(
    ("steps", "name"),
    [
        ((Compress(),), "Compress"),
        ((Standardise(MEAN, MEAN.abs()),), "a scale for each column"),
        ((UnitLength(), Standardise(MEAN)), "Standardise"),
    ],
)
def test_other_steps_are_refused_by_name(atoms, steps, name):
    with pytest.raises(ValueError, match=name):
        cdl.export_sae(model_of(atoms, steps=steps), "sae")
    assert not Path("sae").exists()


def test_a_module_and_an_estimator_are_exported_as_their_models(atoms, x):
    module = cdl.OnlineKSVD(cdl.DictionaryLayer.from_atoms(atoms, NON_NEGATIVE))
    assert cdl.export_sae(module, "module") == cdl.export_sae(module.model, "model")

    learner = cdl.DictionaryLearner(20, 3, task="reconstruct", max_iter=1)
    with pytest.raises(NotFittedError):
        cdl.export_sae(learner, "learner")
    learner.fit(x.numpy())
    learner.sparsity = 5
    assert cdl.export_sae(learner, "learner").max_active == 5


def test_what_cannot_be_exported_says_why(atoms, x):
    model = model_of(atoms)
    with pytest.raises(TypeError, match=r"cdl\.load"):
        cdl.export_sae("model.safetensors", "sae")
    with pytest.raises(ValueError, match="no dictionary"):
        cdl.export_sae(replace(model, dictionary=None), "sae")
    for coder in (cdl.Lasso(0.1), cdl.OMP(8, tolerance=1.0)):
        with pytest.raises(ValueError, match="give typical rows as x"):
            cdl.export_sae(model_of(atoms, coder), "sae")
    with pytest.raises(ValueError, match="64 features"):
        cdl.export_sae(model, "sae", x[:, :10])
    with pytest.raises(ValueError, match="two rows"):
        cdl.export_sae(model, "sae", x[:1])
    with pytest.raises(ValueError, match="missing"):
        cdl.export_sae(model, "sae", x.index_fill(1, torch.tensor(3), torch.nan))
    with pytest.raises(TypeError, match="metadata"):
        cdl.export_sae(model, "sae", metadata={"tokenizer": object()})
    assert not Path("sae").exists()


def test_an_earlier_export_is_replaced_only_on_request_and_whole(atoms, monkeypatch):
    def contents():
        return {path.name: path.read_bytes() for path in Path("sae").iterdir()}

    def fail(_weights):
        raise OSError("the disk is full")

    cdl.export_sae(model_of(atoms), "sae")
    Path("sae/notes.txt").write_text("mine")
    before = contents()
    signed = model_of(atoms, cdl.OMP(8))
    with pytest.raises(FileExistsError, match="overwrite=True"):
        cdl.export_sae(signed, "sae")
    with pytest.raises(NotADirectoryError, match="name a folder"):
        cdl.export_sae(signed, "sae/notes.txt", overwrite=True)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="full"):
        patch.setattr(safetensors.torch, "save", fail)
        cdl.export_sae(signed, "sae", overwrite=True)
    assert contents() == before

    cdl.export_sae(signed, "sae", overwrite=True)
    assert len(Twin("sae").W_dec) == 2 * N_ATOMS
    assert contents().keys() == before.keys()


def test_the_config_has_the_names_and_the_error(atoms):
    names = {"model_name": "gpt2", "hook_name": "blocks.3.hook_resid_pre"}
    export = cdl.export_sae(model_of(atoms), "sae", metadata={"context_size": np.int64(8)}, **names)
    metadata = Twin("sae").config["metadata"]
    assert metadata.items() >= (names | {"context_size": 8}).items()
    assert metadata["cdl_lightning"]["error_ratio"] == export.error_ratio


def test_sae_lens_keeps_the_names_and_joins_the_heads_of_hook_z(atoms, x):
    sae_lens = pytest.importorskip("sae_lens")
    cdl.export_sae(model_of(atoms), "sae", model_name="gpt2", hook_name="blocks.0.attn.hook_z")
    sae = sae_lens.SAE.load_from_disk("sae")
    assert sae.cfg.metadata.model_name == "gpt2"
    by_head = x[:10].view(10, 4, -1)
    twin = Twin("sae")
    torch.testing.assert_close(sae(by_head).flatten(1), twin.decode(twin.encode(x[:10])))


def test_a_joint_coder_needs_no_rows_and_a_batch_is_refused():
    model = cdl.Model.of_layer(cdl.DictionaryLayer(8, 16, cdl.SimultaneousOMP(3)))
    with pytest.raises(ValueError, match="not a batch"):
        cdl.export_sae(model, "sae", x={"x": torch.randn(4, 8)})
    assert cdl.export_sae(model, "sae").max_active == 3
