import math

import pytest
import torch

from cdl_lightning.dictionary import metrics


def test_metrics_equal_their_formulas():
    z, other = torch.tensor([[2.0, 0, 0], [0, 3, 0]]), torch.tensor([[1.0, 0, 0], [4, 0, 0]])
    assert metrics.alignment(z, other) == pytest.approx((0 + 2) / 2)
    assert metrics.uniformity(z) == pytest.approx(-2 * 2)
    assert metrics.unused_atoms(z) == pytest.approx(1 / 3)
    assert metrics.reconstruction_error(other, z) == pytest.approx(math.sqrt(26 / 13))
    assert metrics.reconstruction_error(other, z, z != 0) == pytest.approx(math.sqrt(10 / 13))


def test_coherences():
    atoms = torch.tensor([[1.0, 0], [0, 2], [-3, 4]])
    assert metrics.overlaps(atoms) == pytest.approx((0.8, (0 + 0.6 + 0.8) / 3))


def test_the_classes_add_up_batches_of_any_size():
    z, other, x, estimate = torch.randn(4, 23, 6, dtype=torch.float64)
    z[:, 2] = 0
    z[1:, 4] = 0
    mask = x > -1
    cases = [
        (metrics.ReconstructionError(), (estimate, x, mask), metrics.reconstruction_error),
        (metrics.Alignment(), (z, other), metrics.alignment),
        (metrics.UnusedAtoms(6), (z,), metrics.unused_atoms),
        (metrics.Uniformity(), (z,), metrics.uniformity),
    ]
    for metric, arguments, of_one_batch in cases:
        for part in (slice(0, 1), slice(1, 4), slice(4, None)):
            metric.update(*(argument[part] for argument in arguments))
        assert float(metric.compute()) == pytest.approx(of_one_batch(*arguments))


def test_the_coherence_classes_measure_the_last_dictionary():
    largest, mean = metrics.MutualCoherence(), metrics.MeanCoherence()
    for atoms in (torch.ones(3, 2), torch.tensor([[1.0, 0], [0, 2], [-3, 4]])):
        largest.update(atoms)
        mean.update(atoms)
    assert float(largest.compute()) == pytest.approx(0.8)
    assert float(mean.compute()) == pytest.approx(1.4 / 3)
