import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import cdl_lightning as cdl
from cdl_lightning.kernels import omp_torch, shortlist_torch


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
    x = torch.empty(9, 20, device="meta")
    atoms = torch.empty(30, 20, device="meta")
    mask = torch.empty(9, 20, dtype=torch.bool, device="meta")
    assert omp_torch.omp(x, atoms, mask, omp_torch.Rules(4, 0.1))[1].shape == (9, 4)
    schedule = shortlist_torch.Schedule.of(4, 2, atoms, signed=False)
    assert shortlist_torch.pursue(x, atoms, mask, schedule)[1].shape == (9, 4)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "coder",
    [cdl.OMP(4), cdl.OMP(4, backend="triton"), cdl.ShortlistOMP(4, non_negative=True)],
    ids=repr,
)
def test_greedy_coders_do_not_synchronise(coder):
    if "triton" in repr(coder):
        pytest.importorskip("triton")
    x = torch.randn(64, 32).cuda()
    atoms = cdl.bases.dct(32, 64).cuda()
    expected = coder(x, atoms).values
    torch.cuda.set_sync_debug_mode("error")
    try:
        again = coder(x, atoms).values
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(again, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed"])
def test_the_whole_pipeline_on_cuda(trainer, digits, precision):
    x, y, new, truth = digits
    stages = cdl.AtomAssignment(), cdl.KSVDRefinement(penalty=cdl.ITDB()), cdl.DictionaryMonitor()
    run = trainer(*stages, accelerator="cuda", devices=1, precision=precision)
    run.fit(cdl.SimCDL(cdl.DictionaryLayer(64, 160, cdl.OMP(5))), cdl.VectorDataModule(x, y))
    assert (cdl.load(run.log_dir).predict(new) == truth).mean() > 0.96


@pytest.mark.gpu
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("non_negative", [False, True])
def test_a_shortlist_on_cuda_equals_the_cpu_s(masked, non_negative):
    layer = cdl.DictionaryLayer(48, 700, cdl.ShortlistOMP(8, non_negative=non_negative)).double()
    x = torch.randn(100, 48).double()
    mask = torch.rand(x.shape) > 0.2 if masked else None
    expected = layer.encode(x, mask).to_dense()
    codes = layer.cuda().encode(x, mask)
    torch.testing.assert_close(torch.tensor(codes.to_csr().toarray()), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed", "bf16-true"])
def test_a_stream_on_cuda_gives_the_planted_atoms(trainer, planted, precision):
    truth, x = planted(24_000)
    module = cdl.OnlineKSVD(cdl.DictionaryLayer(20, 50, cdl.OMP(3)), 500)
    run = trainer(accelerator="cuda", devices=1, precision=precision, max_epochs=1)
    run.fit(module, iter(x.split(500)))
    assert ((truth @ module.model.atoms.float().T).abs().amax(1) > 0.99).sum() >= 48


@pytest.mark.gpu
def test_a_reconstruction_on_cuda_gives_the_planted_atoms(trainer, planted):
    truth, x = planted(3000)
    run = cdl.Recipe("reconstruct", 50, 3).assemble(cdl.VectorDataModule(x))
    settings = run.trainer_settings() | {"accelerator": "cuda", "devices": 1}
    trainer(*run.stages, **settings).fit(run.module, run.data)
    assert ((truth @ run.module.model.atoms.float().T).abs().amax(1) > 0.99).sum() >= 48
