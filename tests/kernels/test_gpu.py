import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import cdl_lightning as cdl
from cdl_lightning.kernels import omp_torch

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


def test_the_triton_kernel_compiles_for_sm_90(tmp_path):
    pytest.importorskip("triton")
    script = Path(__file__).with_name("compile_for_h100.py")
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    lines = subprocess.check_output(
        [sys.executable, script], env=environment, text=True
    ).splitlines()
    assert len(lines) == 4 and all(line.endswith("True True") for line in lines)


def test_the_torch_path_never_reads_a_value():
    """Tensors on the meta device have none, so anything that would wait for a GPU fails here."""
    x, atoms = torch.empty(9, 20, device="meta"), torch.empty(30, 20, device="meta")
    mask = torch.empty(9, 20, dtype=torch.bool, device="meta")
    assert omp_torch.omp(x, atoms, mask, omp_torch.Rules(4, 0.1))[1].shape == (9, 4)


@needs_gpu
@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_omp_does_not_synchronise(backend):
    pytest.importorskip(backend)
    x, atoms = torch.randn(64, 32).cuda(), cdl.bases.dct(32, 64).cuda()
    coder = cdl.OMP(4, backend=backend)
    expected = coder(x, atoms).values
    torch.cuda.set_sync_debug_mode("error")
    try:
        again = coder(x, atoms).values
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(again, expected)


@needs_gpu
@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed"])
def test_the_whole_pipeline_on_cuda(trainer, digits, precision):
    x, y, new, truth = digits
    stages = cdl.AtomAssignment(), cdl.KSVDRefinement(penalty=cdl.ITDB()), cdl.DictionaryMonitor()
    run = trainer(*stages, accelerator="cuda", devices=1, precision=precision)
    run.fit(cdl.SimCDL(cdl.DictionaryLayer(64, 160, cdl.OMP(5))), cdl.VectorDataModule(x, y))
    assert (cdl.load(run.log_dir).predict(new) == truth).mean() > 0.96
