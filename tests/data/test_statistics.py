"""Statistics leave out extreme cells and rows."""

import torch

from cdl_lightning.data.statistics import column_moments, shortened


def test_moments_leave_out_a_wild_cell():
    x = torch.randn(300, 1).double()
    x[0] = 1e6
    mean, spread = column_moments(x)
    torch.testing.assert_close(mean, x[1:].mean(0))
    torch.testing.assert_close(spread, x[1:].std(0, correction=0))


def test_a_column_that_is_mostly_zero_keeps_its_rare_large_values():
    x = torch.zeros(300, 1).double()
    x[:20] = 1
    x[0] = 50
    torch.testing.assert_close(column_moments(x).mean, x.mean(0))


def test_a_wild_row_is_cut_back_to_five_times_the_median_length():
    x = torch.tensor([[1.0, 0], [0, 2], [0, -1000]])
    torch.testing.assert_close(shortened(x), torch.tensor([[1.0, 0], [0, 2], [0, -10]]))
