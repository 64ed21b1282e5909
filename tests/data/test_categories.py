"""How a category's levels become columns."""

import torch

from cdl_lightning.data.preprocessing import Preprocessing
from cdl_lightning.data.preprocessing.categories import Categories
from cdl_lightning.data.schema import UNSEEN, Column, Schema


def fit(levels, n_levels, targets=None, **settings):
    column = Column("shop", "category", levels=tuple(map(str, range(n_levels))))
    raw = levels.double()[:, None]
    return Preprocessing(**settings).fit(raw, targets, Schema.of_table((column,)))


def block_of_each_level(levels, n_levels, targets=None):
    """Before centring, and with indicators of 1."""
    step = fit(levels, n_levels, targets).find(Categories)
    return (step(torch.arange(n_levels).double()[:, None]) + step.means) / step.height


def test_up_to_64_levels_are_one_hot():
    blocks = block_of_each_level(torch.arange(64), 64)
    torch.testing.assert_close(blocks, torch.eye(64).double())


def test_of_more_levels_32_are_one_hot_and_the_others_get_different_pairs_of_columns():
    blocks = block_of_each_level(torch.arange(200), 200)
    torch.testing.assert_close(blocks[:32], torch.eye(32, 64).double())
    is_on = blocks[32:] > 0.1
    assert not is_on[:, :32].any()
    assert (is_on.sum(1) == 2).all()
    assert len(is_on.unique(dim=0)) == 200 - 32


def test_a_target_encoding_is_shrunk_more_for_a_rare_level_and_wholly_for_noise():
    levels = torch.cat([torch.arange(100).repeat(40), torch.tensor([100])])
    targets = (torch.rand(len(levels)) < 0.1 + 0.8 * (levels % 2)).long()
    targets[-1] = 1
    excess_shares = levels.bincount(targets.double()) / levels.bincount() - targets.double().mean()
    shrinkage = block_of_each_level(levels, 101, targets)[:, 33] / excess_shares
    assert 0.95 < shrinkage[:100].min() <= shrinkage[:100].max() < 1
    # The variance is 0.16 between the levels, and 0.09 within them.
    assert abs(shrinkage[100] - 0.16 / (0.16 + 0.09)) < 0.05

    noise = torch.randint(2, levels.shape)
    assert block_of_each_level(levels, 101, noise)[:, 32:].abs().max() < 1e-9


def test_an_unseen_level_is_missing_except_for_a_detector():
    levels = torch.arange(90) % 3
    new = torch.tensor([[1.0], [UNSEEN]]).double()
    _, mask = fit(levels, 3)(new)
    assert mask.tolist() == [[True] * 3, [False] * 3]
    x, mask = fit(levels, 3, deviations=10.0)(new)
    assert mask is None
    assert x[1].norm() > 5 * x[0].norm()
