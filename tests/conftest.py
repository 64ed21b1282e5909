import importlib.util
import os

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits, load_wine

import cdl_lightning as cdl
from cdl_lightning.cli.main import main

CUDA = torch.cuda.is_available()
if not CUDA:
    os.environ["TRITON_INTERPRET"] = "1"  # Read when Triton is imported, which Lightning does.


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    """Each test has its own folder, seed and environment (seed_everything writes to it)."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    environment = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(environment)


@pytest.fixture(params=["direct", "gram", "residual", "torch", "triton", "torch on cuda"])
def omp(request, monkeypatch):
    """Builds a layer on each of OMP's back ends in turn."""
    name = request.param
    if name == "triton" and not importlib.util.find_spec("triton"):
        pytest.skip("Triton is not installed")
    if name == "torch on cuda" and not CUDA:
        pytest.skip("no GPU")
    if name in ("gram", "residual"):
        monkeypatch.setattr("cdl_lightning.kernels.omp_cpu._gram_pays", lambda *_: name == "gram")
        monkeypatch.setattr("cdl_lightning.kernels.omp_cpu._in_place_pays", lambda *_: False)
    backend = "numba" if name in ("direct", "gram", "residual") else name.split()[0]
    device = "cuda" if CUDA and name in ("triton", "torch on cuda") else "cpu"

    def build(atoms, sparsity=None, tolerance=None, **settings):
        return cdl.DictionaryLayer.from_atoms(
            atoms, cdl.OMP(sparsity, tolerance, backend, **settings)
        ).to(device)

    return build


@pytest.fixture(scope="session")
def digits():
    """Training rows, their labels, test rows, their labels."""
    x, y = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(x))
    x, y = x[order].astype(np.float32), y[order]
    return x[:900], y[:900], x[900:], y[900:]


@pytest.fixture(scope="session")
def wine():
    x, y = load_wine(return_X_y=True)
    new = np.arange(len(x)) % 3 == 0
    return x[~new], y[~new], x[new], y[new]


@pytest.fixture
def trainer(tmp_path):
    """Builds a quiet Trainer that writes under the test's folder."""
    from lightning.pytorch import Trainer

    def build(*callbacks, **settings):
        quiet = {"enable_progress_bar": False, "enable_model_summary": False}
        usual = {"accelerator": "cpu", "default_root_dir": tmp_path, "max_epochs": 2}
        return Trainer(callbacks=list(callbacks), **(quiet | usual | settings))

    return build


@pytest.fixture
def command(capsys):
    """Runs `cdl ...` in this process, and returns what it printed."""

    def run(*arguments):
        capsys.readouterr()
        main([str(argument) for argument in arguments])
        return capsys.readouterr().out

    return run
