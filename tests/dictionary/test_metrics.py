import pytest
import torch

from cdl_lightning.dictionary import metrics


@pytest.mark.parametrize("batch", [100, 7])
def test_metrics_equal_their_formulas_at_any_batch_size(batch):
    a, b = torch.randn(2, 101, 6)
    u, v = (torch.nn.functional.normalize(t) for t in (a, b))
    for metric, arguments, expected in (
        (metrics.ReconstructionError(), (a, b), (a - b).norm() / b.norm()),
        (metrics.Alignment(), (a, b), (u - v).square().sum(1).mean()),
        (metrics.Uniformity(), (a,), torch.pdist(u).square().mul(-2).exp().mean().log()),
        (metrics.UnusedAtoms(6), (a * torch.tensor([1, 0, 1, 1, 0, 1]),), 1 / 3),
    ):
        for parts in zip(*(t.split(batch) for t in arguments), strict=True):
            metric.update(*parts)
        assert float(metric.compute()) == pytest.approx(float(expected), rel=1e-5)


def test_coherences():
    atoms = torch.tensor([[1.0, 0], [0, 2], [-3, 4]])
    assert float(metrics.MutualCoherence()(atoms)) == pytest.approx(0.8)
    assert float(metrics.MeanCoherence()(atoms)) == pytest.approx((0 + 0.6 + 0.8) / 3)
