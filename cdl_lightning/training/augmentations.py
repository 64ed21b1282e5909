"""Augmentations of vectors: batched, and drawn independently for every row."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from cdl_lightning.base import checks
from cdl_lightning.base.seeds import seeded, torch_stream
from cdl_lightning.base.tensors import as_tensor, unit_rows, working_dtype

Mask = Tensor | None
"""True where an entry is observed; None if all are."""
View = tuple[Tensor, Mask]
"""Augmented rows, and their mask."""


class Augmentation:
    """Maps rows and their mask to a view. The base class changes nothing.

    Subclass it for an augmentation that needs the mask. Any other can be a plain function.

    >>> import torch
    >>> from cdl_lightning.training.augmentations import Augmentation
    >>> class Reverse(Augmentation):
    ...     def __call__(self, x, mask=None, generator=None):
    ...         return x.flip(1), None if mask is None else mask.flip(1)
    >>> Reverse()(torch.tensor([[1.0, 2.0]]))
    (tensor([[2., 1.]]), None)
    """

    def __call__(self, x: Tensor, mask: Mask = None, generator: Generator | None = None) -> View:
        """A view of each row. The arguments stay as they are.

        Args:
            x: (rows, n_features).
            mask: True where an entry of ``x`` is observed; None if all are.
            generator: The source of all random draws; by default torch's own.

        Returns:
            The augmented rows, and their mask.
        """
        return x, mask


def _uniform_for_each_row(x: Tensor, generator: Generator | None) -> Tensor:
    """A column of numbers that are uniform in [0, 1), of the type and on the device of ``x``."""
    return torch.rand(len(x), 1, generator=generator, dtype=x.dtype, device=x.device)


def _row_products(a: Tensor, b: Tensor) -> Tensor:
    """The inner product of each row of ``a`` with the same row of ``b``, as a column."""
    return torch.linalg.vecdot(a, b)[:, None]


@dataclass
class Rotation(Augmentation):
    """Turns each row in a random plane.

    With orthonormal u and v that span the plane, ``a = x . u``, ``b = x . v`` and the angle t, the
    view is::

        x + (a (cos t - 1) - b sin t) u + (a sin t + b (cos t - 1)) v

    >>> import torch
    >>> import cdl_lightning as cdl
    >>> view, mask = cdl.Rotation(degrees=30)(torch.tensor([[3.0, 4.0, 0.0]]))
    >>> round(float(view.norm()), 3)
    5.0

    Args:
        degrees: The angle is uniform within this much either way.
    """

    degrees: float = 2.0

    def __post_init__(self) -> None:
        self.degrees = checks.within("degrees", self.degrees)

    def __call__(self, x: Tensor, mask: Mask = None, generator: Generator | None = None) -> View:
        if x.shape[1] < 2:  # There is no plane to turn in.
            return x, mask
        u, v = torch.randn(2, *x.shape, generator=generator, dtype=x.dtype, device=x.device)
        u = unit_rows(u)
        v = unit_rows(v.addcmul_(u, _row_products(u, v), value=-1))  # Gram-Schmidt.
        angle = (2 * _uniform_for_each_row(x, generator) - 1) * math.radians(self.degrees)

        a = _row_products(x, u)
        b = _row_products(x, v)
        cos_minus_one = angle.cos() - 1
        sin = angle.sin()
        along_u = a * cos_minus_one - b * sin
        along_v = a * sin + b * cos_minus_one
        return x.addcmul(u, along_u).addcmul_(v, along_v), mask


@dataclass
class Cutout(Augmentation):
    """Hides some random features of each row, but never all.

    >>> import torch
    >>> import cdl_lightning as cdl
    >>> view, mask = cdl.Cutout(share=0.25)(torch.ones(2, 8))
    >>> mask.sum(1)
    tensor([6, 6])

    Args:
        share: The share of the features to hide.
        masked: Whether they are masked, so that the coder ignores them. If not, they become zero.
    """

    share: float = 0.2
    masked: bool = True

    def __post_init__(self) -> None:
        self.share = checks.within("share", self.share, below=1)

    def __call__(self, x: Tensor, mask: Mask = None, generator: Generator | None = None) -> View:
        n_features = x.shape[1]
        n_hidden = min(round(self.share * n_features), n_features - 1)
        if not n_hidden:
            return x, mask
        priorities = torch.rand(x.shape, generator=generator, device=x.device)
        hidden_features = priorities.topk(n_hidden, sorted=False).indices

        if not self.masked:
            return x.scatter(1, hidden_features, 0), mask
        if mask is None:
            mask = torch.ones_like(x, dtype=torch.bool)
        return x, mask.scatter(1, hidden_features, False)


@dataclass
class Noise(Augmentation):
    """Adds Gaussian noise in proportion to each row's size.

    >>> import torch
    >>> import cdl_lightning as cdl
    >>> view, mask = cdl.Noise(level=0.1)(torch.ones(1, 1000))
    >>> bool(view.std() < 0.12)
    True

    Args:
        level: A row's sigma is uniform from 0 to this many times its root mean square.
    """

    level: float = 0.2

    def __post_init__(self) -> None:
        self.level = checks.within("level", self.level)

    def __call__(self, x: Tensor, mask: Mask = None, generator: Generator | None = None) -> View:
        rms = torch.linalg.vector_norm(x, dim=1, keepdim=True) / math.sqrt(x.shape[1])
        sigma = self.level * rms * _uniform_for_each_row(x, generator)
        noise = torch.randn(x.shape, generator=generator, dtype=x.dtype, device=x.device)
        return x.addcmul(noise, sigma), mask


@dataclass
class Blur(Augmentation):
    """A 3-tap Gaussian filter along the features. It suits signals and images, but not tables.

    The taps are ``exp(-1 / (2 s^2))``, 1 and the first again, for a row's standard deviation s.
    They are divided by their sum over the observed entries, so a constant row stays as it is.

    >>> import torch
    >>> import cdl_lightning as cdl
    >>> view, mask = cdl.Blur(sigma=1.0)(torch.full((1, 4), 2.0))
    >>> view
    tensor([[2., 2., 2., 2.]])

    Args:
        sigma: A row's filter has a standard deviation that is uniform from 0 to this.
    """

    sigma: float = 0.5

    def __post_init__(self) -> None:
        self.sigma = checks.positive("sigma", self.sigma)

    def __call__(self, x: Tensor, mask: Mask = None, generator: Generator | None = None) -> View:
        sigma = self.sigma * _uniform_for_each_row(x, generator)
        side_tap = torch.exp(-0.5 / sigma**2)  # The middle tap is 1.

        def filtered(rows: Tensor) -> Tensor:
            padded = F.pad(rows, (1, 1))
            return rows + side_tap * (padded[:, 2:] + padded[:, :-2])

        # Dividing by the filtered mask leaves out hidden neighbours, and those past either end.
        is_observed = torch.ones_like(x[:1]) if mask is None else mask.to(x.dtype)
        return filtered(x * is_observed) / filtered(is_observed).clamp_min(1), mask


Augment = Sequence[Augmentation | Callable] | Augmentation | Callable
"""What users may pass as ``augment``: augmentations or plain functions, or a single one."""


@dataclass
class Compose(Augmentation):
    """Applies several augmentations in turn.

    >>> import torch
    >>> import cdl_lightning as cdl
    >>> augment = cdl.Compose([lambda images: images.flip(-1), cdl.Cutout(0.25)], shape=(2, 2))
    >>> view, mask = augment(torch.tensor([[1.0, 2.0, 3.0, 4.0]]))
    >>> view, int(mask.sum())
    (tensor([[2., 1., 4., 3.]]), 3)

    Args:
        steps: Augmentations, or plain functions from a batch of samples to another.
        shape: The shape in which a plain function gets each sample.
    """

    steps: Sequence[Augmentation | Callable]
    shape: tuple[int, ...] = (-1,)

    def __call__(self, x: Tensor, mask: Mask = None, generator: Generator | None = None) -> View:
        for step in self.steps:
            if isinstance(step, Augmentation):
                x, mask = step(x, mask, generator)
            else:
                x = self._apply_function(step, x, generator)
        return x, mask

    def _apply_function(self, function: Callable, x: Tensor, generator: Generator | None) -> Tensor:
        """Call a user's function on a copy of the rows, with its draws seeded by ``generator``."""
        seed = torch.randint(2**62, (), generator=generator, device=x.device)
        samples = x.clone().reshape(len(x), *self.shape)
        with seeded(int(seed), x.device):
            view = as_tensor(function(samples))
        if view.shape[:1] != x.shape[:1] or view.numel() != x.numel():
            raise ValueError(
                f"an augmentation must keep the batch's size, but for {len(x)} samples of "
                f"{x.shape[1]} values it gave the shape {tuple(view.shape)}"
            )
        return view.reshape(x.shape).to(x)


def draw_view(
    augment: Augment | None, shape: tuple[int, ...], rows: View, seed: int, *position: int
) -> View:
    """One view of each row, in at least float32. It depends only on the arguments.

    Args:
        augment: The user's augmentations; by default a rotation, a cutout and noise.
        shape: The shape in which a plain function gets each sample.
        rows: The preprocessed rows, and their mask.
        seed: The run's seed.
        position: Numbers that tell this draw from the run's others, such as the rank and the step.
    """
    x, mask = rows
    compose = Compose(_steps_of(augment), shape)
    generator = torch_stream(seed, "views", *position, device=x.device)
    with torch.autocast(x.device.type, enabled=False):
        return compose(x.to(working_dtype(x.dtype)), mask, generator)


def _steps_of(augment: Augment | None) -> Sequence[Augmentation | Callable]:
    if augment is None:
        return Rotation(), Cutout(), Noise()
    if isinstance(augment, Compose):
        return augment.steps
    if isinstance(augment, Sequence):
        return augment
    return [augment]
