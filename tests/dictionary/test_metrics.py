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
