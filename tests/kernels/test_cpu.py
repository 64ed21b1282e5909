import multiprocessing
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import cdl_lightning as cdl
from cdl_lightning.kernels import omp_cpu, omp_torch, products, simd, threads
from cdl_lightning.kernels.omp_torch import Rules


def unit(n, m):
    return torch.nn.functional.normalize(torch.randn(n, m))


@pytest.mark.parametrize("seed", range(25))
def test_random_shapes_equal_the_torch_twin(seed):
    rng = np.random.default_rng(seed)
    m, n, rows = (int(2 ** rng.uniform(1.6, top)) for top in (9.5, 9.5, 9))
    s, atoms, x = (
        int(rng.integers(1, min(m - 1, n, 24) + 1)),
        unit(n, m).double(),
        torch.randn(rows, m).double(),
    )
    expected = omp_torch.omp(x, atoms, None, Rules(s))
    for form in (omp_cpu.by_gram, omp_cpu.by_residual):
        torch.testing.assert_close(form(x, atoms, None, Rules(s)), expected)
    few = omp_cpu.from_weight(x[:1], atoms * torch.rand(n, 1), s, None)
    torch.testing.assert_close(
        (few.indices, few.values), [t[:1] for t in expected], atol=1e-6, rtol=1e-5
    )


@pytest.mark.parametrize("signed", [True, False])
def test_long_codes_over_many_atoms_equal_the_torch_twin(signed):
    """These are the passes that prepare the runner-up."""
    x, atoms = torch.randn(20, 90).double(), unit(1500, 90).double()
    given = x, atoms, None, Rules(40, None, signed)
    torch.testing.assert_close(omp_cpu.by_gram(*given), omp_torch.omp(*given))


def test_the_paths_for_narrow_vectors_give_the_same_codes():
    """Those of a processor with AVX2 alone, on one that has more."""
    if simd.BYTES == 32:
        pytest.skip("every other test runs those paths here")
    program = (
        "import torch; from cdl_lightning.kernels import omp_cpu, omp_torch, simd;"
        "torch.manual_seed(0); x, d = torch.randn(200, 301), torch.randn(900, 301); "
        "d /= d.norm(dim=1, keepdim=True);"
        "want = omp_torch.omp(x, d, None, omp_torch.Rules(12))[0];"
        "got = omp_cpu.by_gram(x, d, None, omp_torch.Rules(12))[0],"
        "omp_cpu.from_weight(x[:1], d, 12, None).indices;"
        "print(simd.BYTES, *((g == want[: len(g)]).float().mean().item() > 0.99 for g in got))"
    )
    haswell = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma"}
    printed = subprocess.check_output([sys.executable, "-c", program], env=os.environ | haswell)
    assert printed.split() == [b"32", b"True", b"True"]


def test_the_gram_matrix_equals_numpy():
    atoms = unit(203, 700).numpy()
    np.testing.assert_allclose(
        products.gram(atoms, products.pack(atoms))[:203, :203], atoms @ atoms.T, atol=1e-5
    )


def test_fifty_thousand_atoms_need_no_gram_matrix(monkeypatch):
    monkeypatch.setattr(products, "gram", None)
    atoms = unit(50_000, 32)
    codes = cdl.DictionaryLayer.from_atoms(atoms, cdl.OMP(2)).encode(3 * atoms[::100])
    assert codes.indices[:, 0].tolist() == list(range(0, 50_000, 100))


@pytest.mark.parametrize("openmp", [True, False])
@pytest.mark.parametrize("setting", [1, 3])
def test_work_follows_the_thread_setting(monkeypatch, setting, openmp):
    monkeypatch.setattr(torch, "get_num_threads", lambda: setting)
    if not openmp:
        monkeypatch.setattr(threads, "_openmp_entry", lambda: None)
    members, done, together = set(), [], threading.Barrier(setting, timeout=20)

    def work(spans):
        together.wait()
        members.add(threading.get_ident())
        done.extend(spans)

    threads.share(work, 10, 3, cost=1e9)
    assert len(members) == setting and sorted(done) == [(0, 3), (3, 6), (6, 9), (9, 10)]
    with pytest.raises(ZeroDivisionError):
        threads.share(lambda _: 1 / 0, 10, 3, cost=1e9)


def test_calling_threads_and_a_forked_worker_get_the_same_codes():
    layer, x = cdl.DictionaryLayer(64, 256), torch.randn(3000, 64)
    expected = layer.encode(x).values
    with ThreadPoolExecutor(2) as pool:
        assert all(torch.equal(codes.values, expected) for codes in pool.map(layer.encode, [x] * 6))
    if "fork" in multiprocessing.get_all_start_methods():
        settings = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 60}
        loader = torch.utils.data.DataLoader(
            [x], None, collate_fn=lambda r: layer.encode(r).values, **settings
        )
        assert torch.equal(next(iter(loader)), expected)


def test_kernels_compile_where_no_cache_can_be_written(tmp_path):
    copy = tmp_path / "cdl_lightning"
    shutil.copytree(Path(cdl.__file__).parent, copy, ignore=shutil.ignore_patterns("__pycache__"))
    (copy / "kernels" / "__pycache__").touch()  # A file in the way stops even root.
    nowhere = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), os.devnull)
    program = (
        "import numpy as np; from cdl_lightning.kernels import products as p;"
        "print(p.__file__, p.pack(np.ones((2, 3), 'f')).sum())"
    )
    printed = subprocess.check_output(
        [sys.executable, "-c", program], env=os.environ | nowhere, text=True
    )
    assert printed.split() == [str(copy / "kernels" / "products.py"), "6.0"]
