"""A batch from a user's own loader: its samples, their partners and their labels."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self, TypeGuard

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.base.tensors import as_tensor
from cdl_lightning.data.labels import encode_labels, match_labels
from cdl_lightning.data.pairs import paired_rows
from cdl_lightning.data.preprocessing import Preprocessor
from cdl_lightning.data.rows import Rows
from cdl_lightning.reading.pairs import require_equal_counts, require_equal_widths

_FORMS = "x or (x, y), or for pairs (x, paired), (x, paired, y) or ((x, paired), y)"
# A second part that is over this many times narrower than the samples holds their targets.
_NARROWEST_PARTNER = 4


class Batch(NamedTuple):
    samples: Tensor
    """On the CPU, in the shape that the loader gave them."""
    labels: ndarray | None
    """One for each sample; None if the batch has no targets that can be class labels."""
    partners: Tensor | None = None
    """What came in the place of the samples' positives, whatever its shape."""

    def copy(self) -> Self:
        """A loader may reuse its buffers, and a worker's tensor holds a file descriptor."""
        partners = None if self.partners is None else self.partners.clone()
        return self._replace(samples=self.samples.clone(), partners=partners)

    @property
    def numbers_per_sample(self) -> int:
        partner_size = 0 if self.partners is None else self.partners[0].numel()
        return self.samples[0].numel() + partner_size

    def flat_partners(self) -> Tensor | None:
        """The partners as rows, which are refused unless they match the samples."""
        if self.partners is None:
            return None
        names = "a batch's first part", "its second"
        rows = self.partners.flatten(1)
        try:
            require_equal_counts(len(self.samples), len(rows), *names)
            require_equal_widths(self.samples.flatten(1).shape[1], rows.shape[1], *names)
        except ValueError as error:
            raise ValueError(f"{error}. If it holds targets, leave it out of the loader") from None
        return rows


def unpack(batch: object) -> Batch:
    """A loader's batch, which must have one of the ``_FORMS``.

    The last of those may go on with other parts, such as the names of files.
    """
    parts = list(batch) if isinstance(batch, list | tuple) else [batch]
    if parts and isinstance(parts[0], list | tuple):
        return _unpack_nested(parts[0], others=parts[1:])
    return _unpack_flat(parts)


def _unpack_nested(pair: Sequence[object], others: Sequence[object]) -> Batch:
    """``((x, paired), y, ...)``, or only ``((x, paired),)``."""
    if len(pair) != 2 or not (_are_samples(pair[0]) and _are_samples(pair[1])):
        raise _wrong_form(pair)
    return _batch_of(pair[0], partners=pair[1], others=others)


def _unpack_flat(parts: Sequence[object]) -> Batch:
    """``(x,)``, ``(x, y)``, ``(x, paired)`` or ``(x, paired, y)``."""
    if not parts or not _are_samples(parts[0]):
        raise _wrong_form(parts)
    samples = parts[0]
    others = parts[1:]
    partners = None
    if others and _are_samples(others[0]) and _may_be_partners(others[0], samples):
        partners = others[0]
        others = others[1:]
    if len(others) > 1:
        raise _wrong_form(parts)
    if partners is not None and others and getattr(others[0], "shape", None) == samples.shape:
        raise ValueError(
            "a batch has three like parts: leave out the negatives, which come from the batch"
        )
    return _batch_of(samples, partners, others)


def _batch_of(
    samples: Tensor | ndarray, partners: Tensor | ndarray | None, others: Sequence[object]
) -> Batch:
    """The first of any ``others`` holds the targets."""
    labels = None
    if others and others[0] is not None:
        labels = _class_labels(others[0], len(samples))
    if partners is None:
        return Batch(_on_cpu(samples), labels)
    return Batch(_on_cpu(samples), labels, _on_cpu(partners))


def _wrong_form(parts: Sequence[object]) -> ValueError:
    shapes = ", ".join(str(getattr(part, "shape", type(part).__name__)) for part in parts[:4])
    return ValueError(f"a loader must yield {_FORMS}, with a batch as x, but it gave {shapes}")


def _are_samples(part: object) -> TypeGuard[Tensor | ndarray]:
    return isinstance(part, Tensor | ndarray) and part.ndim >= 2


def _may_be_partners(part: Tensor | ndarray, samples: Tensor | ndarray) -> bool:
    """False for targets: far fewer numbers than a sample has, integers beside floats, or labels."""
    if isinstance(part, ndarray) and part.dtype.kind not in "biuf":
        return False
    part = as_tensor(part)
    samples = as_tensor(samples)
    if samples.is_floating_point() and not part.is_floating_point():
        return False

    if part.shape == samples.shape and torch.equal(part.nan_to_num(), samples.nan_to_num()):
        return False  # These are an autoencoder's targets.

    width = math.prod(part.shape[1:])
    sample_width = math.prod(samples.shape[1:])
    if width == 1 or _NARROWEST_PARTNER * width < sample_width:
        return False
    values = part.flatten(1).float().nan_to_num()
    is_binary = bool(((values == 0) | (values == 1)).all())
    if width == sample_width:  # Zeros and ones are partners only of whole numbers, as in counts.
        return not is_binary or bool((samples.float().nan_to_num() % 1 == 0).all())
    are_probabilities = (values >= 0).all() and ((values.sum(1) - 1).abs() < 0.01).all()
    return not (is_binary or are_probabilities)


def _on_cpu(samples: Tensor | ndarray) -> Tensor:
    tensor = as_tensor(samples).detach().cpu()
    if tensor.dtype == torch.bfloat16:  # NumPy has no such type.
        return tensor.float()
    return tensor


def _class_labels(y: object, n_samples: int) -> ndarray | None:
    """``y`` as a flat array; None if it holds fractions, or not one value for each sample."""
    if isinstance(y, Tensor):
        if y.is_floating_point():
            y = y.detach().double()
        y = y.cpu().numpy()
    labels = np.asarray(y).reshape(-1)
    if len(labels) != n_samples:
        return None
    if labels.dtype.kind == "f" and np.nan_to_num(labels % 1).any():
        return None
    return labels


def loader_rows(
    batch: object, preprocessor: Preprocessor, classes: ndarray | None, is_scored: bool
) -> Rows:
    """A loader's batch as flat, preprocessed rows. Of pairs, the first rows are selected.

    Args:
        batch: What the loader gave.
        preprocessor: That of the fit.
        classes: The labels that the fit knows, if it has any. Targets are positions in these.
        is_scored: Whether all other labels get the one target after those, or else one each.
    """
    unpacked = unpack(batch)
    x = unpacked.samples.flatten(1)
    if x.shape[1] != preprocessor.n_inputs:
        raise ValueError(f"expected rows of {preprocessor.n_inputs} features, got {x.shape[1]}")

    targets = None
    if unpacked.labels is not None:
        targets = _targets(unpacked.labels, classes, is_scored)
    rows = Rows(x.numpy(), targets)
    partners = unpacked.flat_partners()
    if partners is not None:
        rows = paired_rows(rows, partners.numpy()).pairs()
    return rows.preprocessed(preprocessor)


def _targets(labels: ndarray, classes: ndarray | None, is_scored: bool) -> ndarray:
    if classes is None:
        return encode_labels(labels, unlabelled=None).targets
    targets = match_labels(labels, classes.tolist())
    is_unknown = targets == len(classes)
    if not is_scored and is_unknown.any():
        targets[is_unknown] += encode_labels(labels[is_unknown], unlabelled=None).targets
    return targets
