"""What a recording's detector has learned besides its atoms. A model file holds it by name."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy import ndarray
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from cdl_lightning.jobs.detection.relations import Relations
from cdl_lightning.jobs.recordings.channels import ChannelProfiles
from cdl_lightning.jobs.recordings.descriptors import N_FOLDS, Windowing, as_records
from cdl_lightning.jobs.recordings.statistics import BASELINE_SPAN, SHORT_SPAN
from cdl_lightning.jobs.recordings.written_times import StoredTime


@dataclass(frozen=True, eq=False, kw_only=True)
class Calibration(Relations):
    """The scales of the windows' residuals, the statistics' block maxima, and the threshold.

    A window's score in a member is (residual / the atom's usual residual - median) / tail.
    Files of format 2 have no relations, and none of the fields after ``threshold``.
    """

    groups: Tensor
    """Each atom's member: 3 times its descriptor's number, plus the fold that it did not see."""
    windowing: Windowing
    usual_residuals: Tensor
    """Each atom's usual residual."""
    residual_medians: Tensor
    """For each descriptor, the median of residual / usual residual over held-out windows."""
    residual_tails: Tensor
    """For each descriptor, the distance from that median to about the 99th percentile."""
    is_clean: bool
    """Whether the training recording was normal throughout, which the user says by ``novelty``."""
    threshold: float = math.inf
    """A step with a higher score is flagged."""
    channel_profiles: Tensor | None = None
    """(4, channels): the fields of ``ChannelProfiles``."""
    block_maxima: Tensor | None = None
    """The ``BlockMaxima.values`` of the training recording."""
    block_length: int = 0
    """The number of steps in each of those blocks."""
    limit_score: float = math.inf
    """The score of a statistic that just passes its limit, which is also the default threshold."""
    last_samples: Tensor | None = None
    """The last ``n_history_steps`` of the training grid, with infinity for a missing sample."""
    last_time: float | None = None
    """The time at which the training recording ended."""
    last_written_time: StoredTime | None = None
    """The same as its source wrote it. Files up to format 5 do not have it."""

    def __post_init__(self) -> None:
        if isinstance(self.windowing, dict):  # A model file holds it as plain values.
            object.__setattr__(self, "windowing", Windowing.from_plain(self.windowing))

    @property
    def n_history_steps(self) -> int:
        """How many earlier steps a step's score can depend on."""
        longest = max(self.windowing.longest_span, BASELINE_SPAN, *self.windowing.seasons)
        return 2 * longest + SHORT_SPAN

    @property
    def profiles(self) -> ChannelProfiles | None:
        if self.channel_profiles is None:
            return None
        return ChannelProfiles(*self.channel_profiles.numpy())

    @cached_property
    def descriptor_records(self) -> ndarray:
        """The descriptors as the kernels take them, with their calibration and their atoms."""
        records = as_records(self.windowing.descriptors)
        records["median"] = self.residual_medians.numpy()
        records["tail"] = self.residual_tails.numpy()
        # Member m has the atoms from member_bounds[m] to member_bounds[m + 1].
        member_bounds = np.append(0, self.groups.bincount().cumsum(0))
        records["bounds"] = sliding_window_view(member_bounds, N_FOLDS + 1)[::N_FOLDS]
        return records
