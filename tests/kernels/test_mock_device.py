"""What can be shown of a GPU without one: where tensors go, and at what precision."""

import os
import subprocess
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import cdl_lightning as cdl
from cdl_lightning.data.rows import Rows
from cdl_lightning.dictionary.minibatch import Refinement, StreamLearner, start_from_rows
from cdl_lightning.dictionary.passes import Search, refine
from cdl_lightning.dictionary.update import CodedRows

DEVICE = torch.device("meta")


class Remote(torch.Tensor):
    """Claims to be on another device, and holds real numbers."""

    @staticmethod
    def __new__(cls, numbers):
        remote = torch.Tensor._make_wrapper_subclass(
            cls, numbers.shape, strides=numbers.stride(), dtype=numbers.dtype, device=DEVICE
        )
        remote.numbers = numbers
        return remote

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise AssertionError("a Remote was used outside of MockDevice")

    def tolist(self):
        return self.cpu().tolist()


class MockDevice(TorchDispatchMode):
    """Runs operations on Remotes, refuses to mix devices, and notes the largest copy back."""

    largest_copy = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
        remotes = [tensor for tensor in tensors if isinstance(tensor, Remote)]
        target = kwargs.get("device") or (DEVICE if remotes else torch.device("cpu"))
        name = operation.__name__.split(".")[0]
        if remotes and name in ("index", "index_put", "index_put_"):
            assert isinstance(args[0], Remote), "a tensor on the host has indices on the device"
        elif remotes:
            assert all(t.ndim == 0 or isinstance(t, Remote) for t in tensors), (
                f"{name} mixes devices"
            )
        if name == "_to_copy" and remotes and target != DEVICE:
            self.largest_copy = max(self.largest_copy, args[0].numel())
        if "device" in kwargs:
            kwargs["device"] = torch.device("cpu")
        plain_args, plain_kwargs = tree_map_only(Remote, lambda t: t.numbers, (args, kwargs))
        result = operation(*plain_args, **plain_kwargs)
        if operation._schema.is_mutable and remotes:
            return args[0]
        return tree_map_only(torch.Tensor, Remote, result) if target == DEVICE else result


@pytest.mark.parametrize(
    ("coder", "positive"),
    [
        (cdl.OMP(3), False),
        (cdl.OMP(3), True),
        (cdl.OMP(8, non_negative=True), False),
        (cdl.OMP(16), False),
    ],
    ids=repr,
)
def test_a_stream_sends_no_rows_or_atoms_to_the_host(planted, monkeypatch, coder, positive):
    pays = "cdl_lightning.dictionary.minibatch._shortlist_pays"
    monkeypatch.setattr(pays, lambda shortlist, _: shortlist.non_negative)
    x = planted(3000)[1].double()
    x[305, 5] = torch.nan
    random = torch.nn.functional.normalize(torch.randn(50, 20).double())

    def learn(device):
        rows = x.to(device)
        atoms = start_from_rows(random.to(device), rows[:300])
        return StreamLearner(coder, 300, positive).learn(atoms, rows[300:])

    expected, expected_scores = learn("cpu")
    with MockDevice() as device:
        atoms, scores = learn(DEVICE)
    assert device.largest_copy <= 3
    torch.testing.assert_close(atoms.numbers, expected)
    assert scores == pytest.approx(expected_scores)


def test_passes_send_no_rows_or_atoms_to_the_host(planted):
    truth, x = planted(1500)
    rows = Rows(x.numpy()).cached()
    start = torch.nn.functional.normalize(x[:50])
    start[0] = 0  # An atom that no row uses.
    search = Search(cdl.OMP(3), rows[150:], rows[:150], Refinement(60), grows=True)
    halves = [(torch.arange(25), rows[:750]), (torch.arange(25, 50), rows[750:])]
    with MockDevice() as device:
        *_, (atoms, _) = search.passes(start.to(DEVICE))
        by_class = refine(
            start.to(DEVICE), cdl.OMP(3), halves, Refinement(3, penalty=cdl.IDL(), trim=0.1)
        )
        errors = [error for _, error in by_class]
    assert device.largest_copy <= 2
    assert ((truth @ atoms.numbers.T).abs().amax(1) > 0.99).sum() >= 49
    assert errors[-1] < errors[0]


def test_codes_on_a_device_and_with_gradients_become_a_scipy_matrix():
    values = torch.tensor([[1.5, 0.0]], dtype=torch.bfloat16)
    codes = cdl.Codes(torch.tensor([[2, 0]]), values.clone().requires_grad_(), 3)
    assert codes.to_csr().toarray().tolist() == [[0, 0, 1.5]]
    with MockDevice():
        matrix = cdl.Codes(codes.indices.to(DEVICE), values.to(DEVICE), 3).to_csr()
    assert matrix.toarray().tolist() == [[0, 0, 1.5]]


def round_to_tf32(x):
    """TF32 lacks the last 13 bits of float32's mantissa."""
    step = 2**13
    bits = x.contiguous().view(torch.int32)
    return ((bits + step // 2) & -step).view(torch.float32)


class TF32(TorchDispatchMode):
    """Rounds the factors of products and convolutions while torch's flags allow that."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.__name__.split(".")[0]
        assert not any(getattr(a, "dtype", None) == torch.float64 for a in args), name
        matmul = torch.backends.cuda.matmul
        flags = {"mm": matmul, "bmm": matmul, "convolution": torch.backends.cudnn}
        if name in flags and flags[name].allow_tf32:
            args = (round_to_tf32(args[0]), round_to_tf32(args[1]), *args[2:])
        return operation(*args, **kwargs or {})


@pytest.fixture
def tf32(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    torch.backends.cuda.matmul.allow_tf32 = True
    yield TF32()
    torch.backends.cuda.matmul.allow_tf32 = False


@pytest.mark.parametrize("coder", [cdl.OMP(8), cdl.ShortlistOMP(8)], ids=repr)
def test_tf32_does_not_pass_for_a_residual(tf32, coder):
    atoms = torch.nn.functional.normalize(torch.randn(60, 80))
    x = 3 * atoms[:5] + 2 * atoms[5:10] + atoms[10:15]
    with tf32:
        assert (coder(x, atoms).values != 0).sum(1).tolist() == [3] * 5
    assert torch.backends.cuda.matmul.allow_tf32 and torch.backends.cudnn.allow_tf32


def test_tf32_adds_no_events_to_a_convolution(tf32):
    layer = cdl.ConvDictionaryLayer(1, 2, 16, threshold=0.01)
    events = torch.zeros(1, 2, 4000)
    events[0, 0, ::50] = 1000 * (1 + torch.rand(80))
    x = layer.decode(events).detach()
    with tf32, torch.no_grad():
        assert layer(x).count_nonzero() == 80


def test_every_way_to_turn_tf32_on_is_undone_and_put_back():
    """In a process of its own, since torch's two sets of flags cannot be reset."""
    program = """
import torch, types
from cdl_lightning.base.precision import full_float32
matmul, conv = torch.backends.cuda.matmul, torch.backends.cudnn.conv
read = lambda: [flags.fp32_precision for flags in (matmul, conv, torch.backends.mkldnn.matmul)]
for setting in (
    "matmul.allow_tf32 = True",
    "torch.set_float32_matmul_precision('high')",
    "torch.set_float32_matmul_precision('medium')",
    "torch.set_float32_matmul_precision('highest'); matmul.fp32_precision = 'tf32'",
    "torch.backends.cudnn.rnn.fp32_precision = 'ieee'",
):
    exec(setting)
    before = read()
    with full_float32(types.SimpleNamespace(is_cuda=True)):
        assert "tf32" not in read()[:2], setting
    assert read() == before, setting
"""
    if not hasattr(torch.backends.cudnn, "conv"):
        pytest.skip("torch has only the older flags")
    subprocess.run([sys.executable, "-c", program], env=os.environ, check=True)


@pytest.mark.parametrize(
    "coder",
    [
        cdl.Lasso(0.1, l2=0.1, weights=range(1, 13)),
        cdl.GroupLasso(0.2, 3),
        cdl.SimultaneousOMP(3),
        cdl.Threshold(0.2),
    ],
    ids=lambda coder: type(coder).__name__,
)
def test_the_structured_coders_mix_no_devices(coder):
    x = torch.randn(10, 8)
    atoms = torch.nn.functional.normalize(torch.randn(12, 8))
    expected = CodedRows.of(x, None, atoms, coder).losses(coder)
    with MockDevice():
        losses = CodedRows.of(x.to(DEVICE), None, atoms.to(DEVICE), coder).losses(coder)
    torch.testing.assert_close(losses.numbers, expected)
