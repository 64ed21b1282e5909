"""Each row of the tables in docs/coming-from.md runs, where its peer is installed."""

import re
from pathlib import Path

import numpy as np
import pytest
from scipy.signal import convolve, correlate
from sklearn.decomposition import MiniBatchDictionaryLearning, SparseCoder, sparse_encode
from sklearn.linear_model import ElasticNet, Lasso, orthogonal_mp
from sklearn.preprocessing import normalize

import cdl_lightning as cdl

PAGE = (Path(__file__).parents[1] / "docs" / "coming-from.md").read_text("utf-8")
SCIKIT_LEARN = (
    MiniBatchDictionaryLearning,
    SparseCoder,
    sparse_encode,
    ElasticNet,
    Lasso,
    orthogonal_mp,
)


def rows_of(text):
    return re.findall(r"^\| `([^`]+)` \| `([^`]+)` \|", text, re.MULTILINE)


CODING, LEARNING, CONVOLUTION = map(rows_of, re.split("## Learning|## Convolution", PAGE))


def results(theirs, ours, x):
    rng = np.random.default_rng(0)
    names = {"cdl": cdl, "np": np, "X": x, "n": x.shape[1], "dense": lambda a: a.toarray().T}
    names |= {function.__name__: function for function in SCIKIT_LEARN}
    names["D"] = normalize(rng.standard_normal((48, x.shape[1])))
    names["w"] = rng.uniform(0.5, 2, 48)
    names["mask"] = rng.random(x.shape).argsort(1) >= 8
    if "spams." in theirs:
        names["spams"] = pytest.importorskip("spams")
    if "bpdn." in theirs:
        names["bpdn"] = pytest.importorskip("sporco.admm.bpdn")
        names["options"] = names["bpdn"].BPDN.Options({"RelStopTol": 1e-8})
    return eval(theirs, names), eval(ours, names)


def test_every_row_is_found():
    assert len(CODING) + len(LEARNING) + len(CONVOLUTION) == PAGE.count("\n| `")


@pytest.mark.parametrize(("theirs", "ours"), CODING)
def test_both_calls_give_the_same_codes(theirs, ours):
    x = normalize(np.random.default_rng(1).standard_normal((20, 32)))
    expected, codes = results(theirs, ours, x)
    assert np.abs(expected).max() > 0.1
    np.testing.assert_allclose(codes.reshape(expected.shape), expected, atol=2e-4)


@pytest.mark.parametrize(("theirs", "ours"), LEARNING)
def test_our_dictionary_is_as_good_as_the_peers(theirs, ours, planted):
    truth, x = planted(800, n_atoms=16)
    peer, own = (
        np.abs(normalize(atoms) @ truth.numpy().T).max(0).mean()
        for atoms in results(theirs, ours, x.double().numpy())
    )
    assert own > peer - 0.01 > 0.6


@pytest.mark.parametrize(("theirs", "ours"), CONVOLUTION)
def test_our_convolutional_atoms_are_as_good_as_the_peers(theirs, ours):
    cbpdndl = pytest.importorskip("sporco.dictlrn.cbpdndl")
    rng = np.random.default_rng(0)
    truth = normalize(rng.standard_normal((2, 36))).reshape(2, 6, 6)
    images = rng.normal(0, 0.02, (4, 48, 48))
    for atom in truth:
        images += convolve(2.0 * (rng.random((4, 43, 43)) < 0.005), atom[None])
    names = {"cdl": cdl, "cbpdndl": cbpdndl, "S": images, "D0": rng.standard_normal((6, 6, 2))}
    settings = {"MaxMainIter": 200, "CBPDN": {"rho": 10.5}, "CCMOD": {"rho": 10.0}}
    names["options"] = cbpdndl.ConvBPDNDictLearn.Options(settings, dmethod="cns")

    def match(atoms):
        assert atoms.shape == truth.shape
        return np.mean([max(abs(correlate(a, b)).max() for a in atoms) for b in truth])

    assert match(eval(ours, names)) > match(eval(theirs, names)) - 0.01 > 0.6
