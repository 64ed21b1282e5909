import multiprocessing
import os
import platform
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


def random_atoms(n_atoms, n_features):
    return torch.nn.functional.normalize(torch.randn(n_atoms, n_features))


@pytest.mark.parametrize("seed", range(25))
def test_random_shapes_equal_the_torch_twin(seed, force_form):
    rng = np.random.default_rng(seed)
    n_features = int(2 ** rng.uniform(1.6, 9.5))
    n_atoms = int(2 ** rng.uniform(1.6, 9.5))
    n_rows = int(2 ** rng.uniform(1.6, 9))
    rules = Rules(int(rng.integers(1, min(n_features - 1, n_atoms, 24) + 1)))
    atoms = torch.nn.functional.normalize(random_atoms(n_atoms, n_features).double())
    x = torch.randn(n_rows, n_features).double()
    expected = omp_torch.omp(x, atoms, None, rules)

    in_place = omp_cpu.from_weight(x[:5], atoms * torch.rand(n_atoms, 1), rules)
    torch.testing.assert_close(
        (in_place.indices, in_place.values), [part[:5] for part in expected], atol=1e-6, rtol=1e-5
    )
    for form in ("residual", "gram"):
        force_form(form)
        torch.testing.assert_close(omp_cpu.omp(x, atoms, None, rules), expected)


@pytest.mark.parametrize("signed", [True, False])
def test_long_codes_over_many_atoms_equal_the_torch_twin(signed, force_form):
    """Only such long passes prepare the runner-up."""
    force_form("gram")
    x = torch.randn(20, 90).double()
    atoms = random_atoms(1500, 90).double()
    arguments = x, atoms, None, Rules(40, signed=signed)
    torch.testing.assert_close(omp_cpu.omp(*arguments), omp_torch.omp(*arguments))


def near_twins(n_rows):
    """Each atom has a twin whose products differ by less than 16 bits can tell."""
    atoms = random_atoms(150, 61)
    atoms = torch.nn.functional.normalize(torch.cat([atoms, atoms + 1e-4 * random_atoms(150, 61)]))
    return torch.randn(n_rows, 61), atoms


@pytest.mark.parametrize("signed", [True, False])
@pytest.mark.parametrize(
    ("form", "masked"),
    [
        ("screened gram", False),
        ("rounded gram", False),
        ("screened residual", False),
        ("screened residual", True),
    ],
)
def test_screening_tells_near_twins_apart(form, masked, signed, force_form):
    force_form(form)
    x, atoms = near_twins(300)
    mask = None
    if masked:
        mask = torch.rand(x.shape) > 0.2
        x = x * mask
    rules = Rules(7, None, signed)
    expected, _ = omp_torch.omp(x.double(), atoms.double(), mask, rules)
    # Float32 itself misjudges a few twins. Sixteen bits alone misjudge a third.
    assert (omp_cpu.omp(x, atoms, mask, rules)[0] == expected).float().mean() > 0.98


@pytest.mark.parametrize("n_exact", [5, 190])
@pytest.mark.parametrize("form", ["screened gram", "rounded gram"])
def test_rows_that_screening_gives_up_are_still_coded(form, n_exact, force_form):
    """After three atoms nothing is left of these rows, so every atom is a rival."""
    force_form(form)
    atoms = random_atoms(400, 80)
    x = torch.randn(200, 80)
    x[:n_exact] = 3 * atoms[:n_exact] + 2 * atoms[1 : n_exact + 1] + atoms[2 : n_exact + 2]
    arguments = x, atoms, None, Rules(6)
    torch.testing.assert_close(
        omp_cpu.omp(*arguments), omp_torch.omp(*arguments), atol=1e-4, rtol=0
    )


def test_screening_keeps_values_that_are_larger_than_the_row(force_form):
    """Such values, of atoms that are alike, do not fit int16 in the row's units."""
    force_form("screened gram")
    atoms = torch.nn.functional.normalize(torch.randn(60, 40) + 2)
    x = torch.randn(200, 40)
    indices, values = omp_cpu.omp(x, atoms, None, Rules(8))
    assert (values.abs().amax(1) > 1.1 * x.norm(dim=1)).any()
    expected, _ = omp_torch.omp(x.double(), atoms.double(), None, Rules(8))
    assert (indices == expected).float().mean() > 0.995


@pytest.mark.parametrize("n_threads", [2, 5])
def test_threads_that_share_one_row_give_its_code(monkeypatch, n_threads, force_form):
    force_form("direct")
    monkeypatch.setattr(torch, "get_num_threads", lambda: n_threads)
    monkeypatch.setattr(threads, "_WORK_PER_THREAD", 1)
    atoms = torch.nn.functional.normalize(random_atoms(13, 30).double())
    x = torch.stack([torch.randn(30).double(), atoms[3], 0 * atoms[0]])
    arguments = x, atoms, None, Rules(4)
    torch.testing.assert_close(omp_cpu.omp(*arguments), omp_torch.omp(*arguments))


@pytest.mark.parametrize("tolerance", [None, 3.0])
@pytest.mark.parametrize(("form", "masked"), [("gram", 0), ("residual", 0), ("residual", 0.2)])
def test_compiled_lawson_hanson_equals_the_torch_twin(form, masked, tolerance, force_form):
    force_form(form)
    atoms = torch.nn.functional.normalize(torch.randn(41, 30).double() + 0.7)
    mask = torch.rand(100, 30) > masked
    x = (torch.randn(100, 30).double() + 1) * mask
    arguments = x, atoms, mask if masked else None, Rules(12, tolerance, False)
    assert (omp_cpu.omp(*arguments)[1] < 0).any()
    compiled = cdl.Codes(*omp_cpu.non_negative(*arguments), len(atoms))
    twin = cdl.Codes(*omp_torch.non_negative(*arguments), len(atoms))
    torch.testing.assert_close(compiled.to_dense(), twin.to_dense())


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it names features of x86")
@pytest.mark.parametrize(
    ("width", "cpu", "features"), [(32, "haswell", "+avx,+avx2,+fma"), (16, "x86-64", "+sse2")]
)
def test_the_paths_for_narrow_vectors_give_the_same_codes(width, cpu, features):
    """The kernels are compiled for AVX2 alone, and for 16-byte vectors such as Arm's."""
    if width >= simd.BYTES:
        pytest.skip("this processor has no wider ones")
    program = Path(__file__).with_name("narrow_vectors.py")
    environment = os.environ | {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}
    printed = subprocess.check_output([sys.executable, program], env=environment, text=True)
    assert printed.split() == [str(width), "True", "True", "True"]


def test_the_tile_fits_arm_s_registers():
    """Its twelve sums and three operands each take one register, of which Arm has 32."""
    assert simd.register_bytes(["+neon", "+fp-armv8"]) == 16


def test_a_change_to_any_kernel_s_source_renews_the_cache(tmp_path):
    copy = tmp_path / "cdl_lightning"
    shutil.copytree(Path(cdl.__file__).parent, copy, ignore=shutil.ignore_patterns("__pycache__"))
    program = (
        "import numpy as np; from cdl_lightning.kernels import correlators as c;"
        "print(c.Packed.of(np.full((1, 4), 2, 'f')).scales[0])"
    )
    command = [sys.executable, "-c", program]
    assert subprocess.check_output(command, text=True).strip() == "0.25"
    source = copy / "kernels" / "rowwise.py"
    source.write_text(source.read_text().replace("return quick_sum", "return 4 * quick_sum"))
    assert subprocess.check_output(command, text=True).strip() == "0.125"


def test_the_gram_matrix_equals_numpy():
    atoms = random_atoms(203, 700).numpy()
    np.testing.assert_allclose(
        products.gram(atoms, products.pack(atoms))[:203, :203], atoms @ atoms.T, atol=1e-5
    )


def test_fifty_thousand_atoms_need_no_gram_matrix(monkeypatch):
    monkeypatch.setattr(products, "gram", None)
    atoms = random_atoms(50_000, 32)
    codes = cdl.DictionaryLayer.from_atoms(atoms, cdl.OMP(2)).encode(3 * atoms[::100])
    assert codes.indices[:, 0].tolist() == list(range(0, 50_000, 100))


@pytest.mark.parametrize("openmp", [True, False])
@pytest.mark.parametrize("setting", [1, 3])
def test_work_follows_the_thread_setting(monkeypatch, setting, openmp):
    monkeypatch.setattr(torch, "get_num_threads", lambda: setting)
    if not openmp:
        monkeypatch.setattr(threads, "_openmp_entry", lambda: None)
    thread_ids = set()
    all_spans = []
    barrier = threading.Barrier(setting, timeout=20)

    def work(spans):
        barrier.wait()
        thread_ids.add(threading.get_ident())
        all_spans.extend(spans)

    threads.share(work, 10, 3, cost=1e9)
    assert len(thread_ids) == setting
    assert sorted(all_spans) == [(0, 3), (3, 6), (6, 9), (9, 10)]
    with pytest.raises(ZeroDivisionError):
        threads.share(lambda _: 1 / 0, 10, 3, cost=1e9)


def test_calling_threads_and_a_forked_worker_get_the_same_codes():
    layer = cdl.DictionaryLayer(64, 256)
    x = torch.randn(3000, 64)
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
