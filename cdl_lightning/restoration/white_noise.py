"""Measuring white noise: its variance in each channel, and how much of it the channels share.

``patches`` is (channels, patches, values), for one channel or for three colours. Covariances are
(channels, channels), in the units of the scaled channels.
"""

import math

import numpy as np
import torch
from torch import Tensor

from cdl_lightning.restoration.picture import Picture, Shape, cube_side

_FEWEST_PIXELS = 256
_SAMPLE_PATCHES = 20_000
_PATCH_SIDE = 8
# A picture with fewer observed pixels than this is measured in smaller patches.
_SMALL_PICTURE_PIXELS = 4096
_SMALL_PATCH_SIDE = 4
# With fewer patches than this for each value of a patch, no noise is found.
_FEWEST_PATCHES_PER_VALUE = 2

# Noise that is cut off at its middle keeps a third of its variance.
_CLIPPING_LOSS = 3
# At least this many patches for each value of a patch count as unclipped. So do those in which
# the clipped share of each channel is, on average, at most _CLIPPED_SHARE_MARGIN larger.
_UNCLIPPED_PATCHES_PER_VALUE = 16
_CLIPPED_SHARE_MARGIN = 0.05

# At least this share of the patches count as smooth. A smooth patch has at most
# _MOST_RELATIVE_DETAIL times their detail, and _MOST_DETAIL_OVER_NOISE times that of pure noise.
# With less than 2, noise that grows with brightness would be measured only in the dark.
_LEAST_SMOOTH_SHARE = 0.05
_MOST_RELATIVE_DETAIL = 20
_MOST_DETAIL_OVER_NOISE = 2
# The smooth patches are chosen this often, but only once in a signal. There, more rounds would keep
# only the pauses; if those hold pure hum, the white level would be 0 and the hum go unmeasured.
_SELECTION_ROUNDS = 4

# Noise under this share of the patches' variance is not checked for being text.
_LEAST_TEXT_SHARE = 0.002
# In a tenth of the patches of pure noise, the calmest line has under 0.15 of its variance. Lines
# of four pixels are less sure, so they get a wide margin. The keys are the patch's side.
_CALM_QUANTILE = 0.1
_CALMEST_LINE_SHARES = {_PATCH_SIDE: 0.15, _SMALL_PATCH_SIDE: 0.015}
# The paper counts as clipped if more than this share of the values are at the maximum.
_CLIPPED_PAPER_SHARE = 0.1

_JPEG_BLOCK_SIDE = 8
# JPEG's blocks are sought in a square of this side at the picture's top left.
_JPEG_SEARCH_SIDE = 1024
# At a block's edge, the share of steps that exceed the step before is this much above the usual.
_JPEG_EDGE_EXCESS = 0.07


def channel_covariance(picture: Picture, sigma: float | None) -> Tensor:
    """The covariance of white noise between the picture's scaled channels.

    A ``sigma``, in the input's units, sets the channels' root mean square level. Only its
    division among the colours is then measured.
    """
    is_measurable = picture.n_pixels >= _FEWEST_PIXELS
    if sigma is None:
        if not is_measurable:
            raise ValueError(
                f"{picture.n_pixels} values are too few to estimate the noise from: give sigma"
            )
        return _measure_covariance(picture)

    variance = (sigma / picture.span) ** 2
    if picture.is_colour and is_measurable:
        return _with_mean_variance(_measure_covariance(picture), variance)
    return variance * torch.eye(picture.values.shape[-1], dtype=torch.float64)


def _with_mean_variance(covariance: Tensor, variance: float) -> Tensor:
    """A measured covariance, changed so that the mean of its diagonal is ``variance``.

    Content can only add to a measurement, so an excess is taken off the largest eigenvalues. A
    shortfall is added as noise that is independent between the channels.
    """
    eigenvalues, directions = torch.linalg.eigh(covariance)
    n_channels = len(eigenvalues)

    # If the n smallest eigenvalues stay, the others share what remains of the total equally. The
    # largest such share is the cap that gives the right total.
    total = n_channels * variance
    shares = [(total - float(eigenvalues[:n].sum())) / (n_channels - n) for n in range(n_channels)]
    capped = eigenvalues.clamp(0, max(shares))
    return directions * (capped + variance - capped.mean()) @ directions.T


def _measure_covariance(picture: Picture) -> Tensor:
    """Measure it on wholly observed patches. Only colours are taken to share their noise."""
    n_observed = picture.n_pixels if picture.mask is None else picture.mask.any(-1).sum()
    side = _PATCH_SIDE if n_observed >= _SMALL_PICTURE_PIXELS else _SMALL_PATCH_SIDE
    patch_shape = _patch_shape(picture, n_values=side**2)
    patches, mask = picture.sample_channels(patch_shape, _SAMPLE_PATCHES)
    may_be_text = patch_shape == (side, side) and not has_jpeg_blocks(picture)
    n_rounds = 1 if picture.is_signal else _SELECTION_ROUNDS
    is_whole = torch.ones(patches.shape[:2], dtype=torch.bool)
    if mask is not None:
        is_whole = mask.all(2)

    channels_per_block = 3 if picture.is_colour else 1
    blocks = []
    for first in range(0, len(patches), channels_per_block):
        channels = slice(first, first + channels_per_block)
        whole_patches = patches[channels][:, is_whole[channels].all(0)]
        blocks.append(_covariance_of_patches(whole_patches, may_be_text, n_rounds))
    return torch.block_diag(*blocks)


def _patch_shape(picture: Picture, n_values: int) -> Shape:
    """A stretch, a square or a cube of about this many values."""
    if picture.is_volume:
        return picture.patch_shape(cube_side(n_values, picture.sides))
    return picture.patch_shape(n_values if picture.is_signal else math.isqrt(n_values))


def _covariance_of_patches(patches: Tensor, may_be_text: bool, n_rounds: int) -> Tensor:
    """The covariance of white noise in these patches, allowing for clipping and for text."""
    n_channels, n_patches, n_values = patches.shape
    if n_patches < _FEWEST_PATCHES_PER_VALUE * n_values:
        return patches.new_zeros(n_channels, n_channels)

    unclipped_patches = patches[:, _is_least_clipped(patches)]
    covariance = _covariance_in_weakest_directions(unclipped_patches, n_rounds)
    if unclipped_patches.shape[1] < n_patches:
        # Clipping explains only so much of a difference from the measurement on all patches. More
        # than that is content, as on a page where only the paper is clipped.
        overall = _covariance_in_weakest_directions(patches, n_rounds)
        if covariance.trace() > _CLIPPING_LOSS * overall.trace() > 0:
            covariance = _CLIPPING_LOSS * overall

    if may_be_text:
        return _discount_text(covariance, unclipped_patches)
    return covariance


def _is_least_clipped(patches: Tensor) -> Tensor:
    """True for the patches with the fewest values at an end of the range, where noise is cut."""
    n_channels, n_patches, n_values = patches.shape
    low = patches.amin((1, 2), keepdim=True)
    high = patches.amax((1, 2), keepdim=True)
    is_clipped = (patches == low) | (patches == high)
    clipped_shares = is_clipped.float().mean(2).sum(0)

    n_needed = min(n_patches, _UNCLIPPED_PATCHES_PER_VALUE * n_values)
    needed_share = clipped_shares.kthvalue(n_needed).values
    return clipped_shares <= needed_share + _CLIPPED_SHARE_MARGIN * n_channels


def _covariance_in_weakest_directions(patches: Tensor, n_rounds: int) -> Tensor:
    """The channels' covariance in smooth patches, along the directions that hold only noise.

    Content fills a few principal directions of the patches, and white noise fills all equally.
    Fine texture reaches the weak directions too. So, as in the method of Liu, Tanaka and Okutomi,
    each round keeps only the patches whose detail the noise that it measured could explain.
    """
    centred = patches - patches.mean(1, keepdim=True)
    grey = centred.mean(0)
    eigenvalues, directions = torch.linalg.eigh(torch.cov(grey.T))
    n_noise_directions = _count_noise_eigenvalues(eigenvalues.clamp_min(0))
    noise_directions = directions[:, :n_noise_directions]
    content_directions = directions[:, n_noise_directions:]

    # Smooth patches are chosen by the other directions, so the choice does not favour weak noise.
    # Where there is detail nearly everywhere, only what is close to the smoothest will do.
    detail = ((grey - grey.mean(1, keepdim=True)) @ content_directions).square().sum(1)
    lowest_limit = detail.quantile(_LEAST_SMOOTH_SHARE)
    limit = min(detail.quantile(0.5), _MOST_RELATIVE_DETAIL * lowest_limit)
    is_smooth = detail <= limit
    detail = detail[is_smooth]
    weak_parts = centred[:, is_smooth] @ noise_directions

    for _ in range(n_rounds):
        noise = weak_parts[:, detail <= limit].flatten(1)
        covariance = noise @ noise.T / noise.shape[1]
        # The mean of all entries is the noise's variance in the mean of the channels.
        detail_of_noise = covariance.mean() * content_directions.shape[1]
        limit = (_MOST_DETAIL_OVER_NOISE * detail_of_noise).clamp(lowest_limit, limit)
    return covariance


def _count_noise_eigenvalues(ascending: Tensor) -> int:
    """How many of the smallest eigenvalues are noise: the most whose mean is at most their median.

    This is the rule of Chen, Zhu and Heng. An eigenvalue of content raises the mean above that.
    """
    count = len(ascending)
    while ascending[:count].mean() > ascending[count // 2]:
        count -= 1
    return count


def _discount_text(covariance: Tensor, patches: Tensor) -> Tensor:
    """Scale the covariance down to the level of the blank lines, if that is under half of it.

    Text fills the spectrum as noise does, but leaves some rows or columns of a patch blank.
    """
    # The mean of all entries is the noise's variance in the mean of the channels.
    grey_variance = covariance.mean()
    if grey_variance < _LEAST_TEXT_SHARE * patches.var():
        return covariance

    blank_variance = _variance_of_blank_lines(patches.mean(0), grey_variance)
    if grey_variance > 2 * blank_variance:
        return covariance * blank_variance / grey_variance
    return covariance


def _variance_of_blank_lines(grey_patches: Tensor, apparent_variance: Tensor) -> Tensor:
    """The noise's variance as the calmest row or column of each busy patch implies it.

    A patch is busy if it has over half of ``apparent_variance``. If none is, the result is NaN.
    """
    side = math.isqrt(grey_patches.shape[1])
    squares = grey_patches.view(-1, side, side)
    calmest_lines = squares.var(1).minimum(squares.var(2)).amin(1)
    is_busy = squares.var((1, 2)) > apparent_variance / 2
    calm_variance = calmest_lines.where(is_busy, torch.nan).nanquantile(_CALM_QUANTILE)

    is_paper_clipped = (squares == squares.max()).float().mean() > _CLIPPED_PAPER_SHARE
    clipping_loss = _CLIPPING_LOSS if is_paper_clipped else 1
    return calm_variance * (clipping_loss / _CALMEST_LINE_SHARES[side])


def has_jpeg_blocks(picture: Picture) -> bool:
    """Whether the steps between neighbouring pixels are larger in every eighth column."""
    grey = picture.values[:_JPEG_SEARCH_SIDE, :_JPEG_SEARCH_SIDE].mean(2, dtype=float)
    steps = np.abs(np.diff(grey))
    if steps.shape[1] < 2 * _JPEG_BLOCK_SIDE:
        return False

    # For each column, the share of rows in which its step exceeds the one before.
    rising_shares = (steps[:, 1:] > steps[:, :-1]).mean(0)
    by_phase = [rising_shares[phase::_JPEG_BLOCK_SIDE].mean() for phase in range(_JPEG_BLOCK_SIDE)]
    return bool(max(by_phase) > np.median(by_phase) + _JPEG_EDGE_EXCESS)
