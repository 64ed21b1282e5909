import importlib.util
import os
import re

if "PYTEST_XDIST_WORKER" in os.environ:
    # Each worker has one core, and thread pools that spin would starve the others.
    os.environ["OMP_NUM_THREADS"] = "1"
    os.environ["OPENBLAS_NUM_THREADS"] = "1"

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


def pytest_addoption(parser):
    parser.addoption("--redraw", action="store_true", help="replace the tutorials' pictures")
    parser.addoption("--tutorial-seed", type=int, default=0, help="the tutorials' SEED")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not CUDA:
        pytest.skip("no GPU")


# What forces each form of the CPU's kernels, whatever the problem's size.
FORMS = {
    "direct": {"gram_pays": False, "in_place_pays": True},
    "gram": {"gram_pays": True, "screening_pays": False},
    "screened gram": {"gram_pays": True, "screening_pays": True, "rounded_gram_pays": False},
    "rounded gram": {"gram_pays": True, "screening_pays": True, "rounded_gram_pays": True},
    "residual": {"gram_pays": False, "in_place_pays": False, "rounding_pays": False},
    "screened residual": {"gram_pays": False, "in_place_pays": False, "rounding_pays": True},
}


@pytest.fixture
def force_form(monkeypatch):
    """Makes the CPU's kernels take one of FORMS, by fixing the answers of their cost models."""

    def force(name):
        answers = {"in_place_pays": False} | FORMS[name]
        for question, answer in answers.items():
            target = f"cdl_lightning.kernels.omp_costs.{question}"
            monkeypatch.setattr(target, lambda *_, answer=answer: answer)

    return force


@pytest.fixture(
    params=[
        *FORMS,
        "torch",
        pytest.param("triton", marks=[pytest.mark.gpu] if CUDA else []),
        pytest.param("torch on cuda", marks=pytest.mark.gpu),
    ]
)
def omp(request, force_form):
    """Builds a layer on each of OMP's back ends in turn."""
    name = request.param
    if name == "triton" and not importlib.util.find_spec("triton"):
        pytest.skip("Triton is not installed")
    if name in FORMS:
        force_form(name)
    backend = "numba" if name in FORMS else name.split()[0]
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


@pytest.fixture(scope="session")
def examples():
    """Reads the blocks of a Markdown page that are marked ``python``; ``py`` marks a sketch."""

    def read(page):
        return re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)

    return read


@pytest.fixture(scope="session")
def planted():
    """Makes random unit atoms, and rows that each sum a few of them, with some noise."""

    def make(n_rows, n_atoms=50, n_features=20, sparsity=3, noise=0.04, seed=0):
        generator = torch.Generator().manual_seed(seed)
        truth = torch.randn(n_atoms, n_features, generator=generator)
        truth = torch.nn.functional.normalize(truth)
        indices = torch.rand(n_rows, n_atoms, generator=generator).topk(sparsity).indices
        values = torch.randn(n_rows, sparsity, generator=generator)
        x = cdl.Codes(indices, values, n_atoms).decode(truth)
        return truth, x + noise * torch.randn(x.shape, generator=generator)

    return make


@pytest.fixture(scope="session")
def pairs():
    """Makes pairs that share a few factors, under a far stronger nuisance of each row's own."""

    def make(n_pairs, seed=0, n_features=32):
        directions = np.random.default_rng(0).standard_normal((16, n_features))
        rng = np.random.default_rng(seed + 1)
        shared = rng.standard_normal((n_pairs, 8)) @ directions[:8]
        nuisance = 4 * rng.standard_normal((2, n_pairs, 8)) @ directions[8:]
        noise = rng.standard_normal((2, n_pairs, n_features))
        return tuple((shared + nuisance + noise + 3).astype(np.float32))

    return make
