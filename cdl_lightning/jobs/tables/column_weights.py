"""Learning the kernel's column weights and its ridge, from leave-one-out predictions."""

import math
from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cdl_lightning.base.adam import descend
from cdl_lightning.data.rows import Rows
from cdl_lightning.jobs.tables.head import MaternKernel, centred_one_hot

# Each step draws a sample of about this many rows.
ROWS_PER_STEP = 400
# A sample has two rows of each class, so with very many classes it must be cut to this size.
_MAX_ROWS_PER_STEP = 2 * ROWS_PER_STEP
_LEARNING_RATE = 0.2
# The penalties on the squared logs of the factors: those of single columns, and those on all
# column weights and on the noise.
_COLUMN_PENALTY = 20.0
_SCALE_PENALTY = 0.3
_MIN_RIDGE = 1e-3
# Below this Gini impurity of the labels, the rows count for proportionally less than their number.
_FULL_IMPURITY = 1 / 8


def learn_kernel(
    rows: Rows, n_classes: int, steps: int, rng: np.random.Generator
) -> Iterator[tuple[MaternKernel, float]]:
    """After each step of Adam, yield the kernel and the loss.

    The loss is the cross-entropy of leave-one-out predictions in a sample of the labelled ``rows``,
    plus a penalty for leaving equal weights, which fades as the rows grow in number.
    """
    rows = rows.distinct().thinned(rng)
    n_effective_rows = _effective_rows(rows.targets)
    x, _ = rows.sample(rng).load()
    parameters = _Parameters(MaternKernel.plain(x.float()), rows.preprocessor.sources, n_classes)

    def sample_loss() -> Tensor:
        sample = rows.sample(rng, ROWS_PER_STEP)
        sample = sample[rng.permutation(len(sample))[:_MAX_ROWS_PER_STEP]]
        x, _ = sample.load(like=parameters.column_logs)
        labels, intercept = centred_one_hot(sample.targets, n_classes)
        logits = parameters.logits(parameters.kernel().leave_one_out(x, labels) + intercept)
        cross_entropy = F.cross_entropy(logits, torch.from_numpy(sample.targets))
        return cross_entropy + parameters.penalty() / n_effective_rows

    tensors = [parameters.column_logs, parameters.scale_logs]
    for loss in descend(tensors, sample_loss, steps, _LEARNING_RATE):
        with torch.no_grad():
            kernel = parameters.kernel()
        yield kernel, loss


def _effective_rows(targets: np.ndarray) -> float:
    """The number of rows, discounted if nearly all are of one class, since they then say less."""
    class_shares = np.bincount(targets) / len(targets)
    impurity = 1 - np.square(class_shares).sum()
    return max(1.0, len(targets) * min(1.0, impurity / _FULL_IMPURITY))


class _Parameters:
    """What Adam learns: the logs of factors on a starting kernel, which all begin at 0.

    Attributes:
        sources: For each preprocessed column, the input column that it stands for.
        column_logs: (2, columns). The first row has a factor for each preprocessed column. The
            second has one for each input column, which all indicators of a category share.
        scale_logs: The factors on all column weights, on the noise's spread, and on the logits.
    """

    def __init__(self, start: MaternKernel, sources: Tensor, n_classes: int) -> None:
        self.start = start
        self.sources = sources
        self.is_indicator = sources.bincount()[sources] > 1
        # This factor gives the logits about the right size from the start.
        self.start_logit_scale = 2 + 1.5 * math.log(n_classes)
        self.column_logs = torch.zeros(2, len(sources))
        self.scale_logs = torch.zeros(3)

    def kernel(self) -> MaternKernel:
        """The starting kernel with the present factors."""
        separate_logs, category_logs = self.column_logs
        log_weight_scale, log_noise_scale, _ = self.scale_logs
        shared_logs = torch.where(self.is_indicator, category_logs[self.sources], 0)
        factors = (separate_logs + shared_logs + log_weight_scale).exp()
        return MaternKernel(
            column_weights=self.start.column_weights * factors,
            ridge=self.start.ridge * (2 * log_noise_scale).exp() + _MIN_RIDGE,
        )

    def logits(self, estimates: Tensor) -> Tensor:
        """Logits from the regression's ``estimates`` of one-hot labels."""
        _, _, log_logit_scale = self.scale_logs
        return estimates * self.start_logit_scale * log_logit_scale.exp()

    def penalty(self) -> Tensor:
        """A Gaussian prior on the logs of all factors but that on the logits."""
        kernel_scale_logs = self.scale_logs[:2]
        column_penalty = _COLUMN_PENALTY * self.column_logs.square().sum()
        return column_penalty + _SCALE_PENALTY * kernel_scale_logs.square().sum()
