"""The batches of ``OnlineKSVD``: rows or contexts of tokens, with or without an attention mask."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.base.tensors import as_tensor, refuse_infinity
from cdl_lightning.dictionary.huge_rows import NO_POSITION

_FORMS = 'x, (x, y) or {"x": x, "attention_mask": mask}'


@dataclass(frozen=True, eq=False)
class TokenBatch:
    """A checked batch."""

    x: Tensor
    """(samples, ..., features). The last axis but one, if it is not the first, holds the tokens."""
    is_token: Tensor
    """Of the shape of ``x`` without its last axis, and False for padding."""

    @classmethod
    def read(cls, batch: object, n_features: int, sample_shape: tuple[int, ...] = ()) -> Self:
        """Check a loader's batch. Samples of ``sample_shape``, such as images, become rows."""
        samples, attention_mask = _parts(batch)
        if not isinstance(samples, Tensor | ndarray) or samples.ndim < 2:
            given = getattr(samples, "shape", type(samples).__name__)
            raise ValueError(
                f"a loader must yield {_FORMS}, where x is (rows, features) or "
                f"(contexts, tokens, features), but its x is {given}"
            )
        x = as_tensor(samples).detach()
        if x.shape[1:] == sample_shape:
            x = x.flatten(1)
        if x.shape[-1] != n_features:
            raise ValueError(f"expected {n_features} features, got shape {tuple(x.shape)}")
        return cls(x, token_mask(attention_mask, x))

    def of_samples(self, indices: ndarray) -> Self:
        return type(self)(self.x[indices], self.is_token[indices])

    def rows(self) -> Tensor:
        """A copy of the tokens as (rows, features). An infinite entry is refused."""
        rows = self.x.flatten(0, -2).index_select(0, self.is_token.flatten().nonzero()[:, 0])
        if not rows.sum().isfinite():  # One fast pass; only a bad sum needs a closer look.
            is_infinite = self.x.isinf() & self.is_token[..., None]
            refuse_infinity(self.x.where(is_infinite, 0).flatten(0, -2))
        return rows

    def positions(self) -> Tensor:
        """Each row's position in its context, in which padding does not count."""
        if self.x.ndim == 2:
            return torch.full((int(self.is_token.sum()),), NO_POSITION)
        return (self.is_token.cumsum(-1) - 1)[self.is_token].cpu()


def token_mask(attention_mask: object, x: Tensor) -> Tensor:
    """The user's attention mask for ``x`` as booleans. With None, nothing is padding."""
    shape = tuple(x.shape[:-1])
    if attention_mask is None:
        return torch.ones(shape, dtype=torch.bool, device=x.device)
    mask = as_tensor(attention_mask).to(x.device)
    if mask.shape != shape:
        raise ValueError(
            f"attention_mask has shape {tuple(mask.shape)}, but x of shape {tuple(x.shape)} "
            f"needs {shape}, one value for each token"
        )
    invalid = mask[(mask != 0) & (mask != 1)]
    if len(invalid):
        raise ValueError(
            f"attention_mask holds {float(invalid[0]):g}: give 1 for a token and 0 for padding"
        )
    return mask.bool()


def _parts(batch: object) -> tuple[object, object]:
    """The batch's ``x``, and its attention mask or None."""
    if isinstance(batch, Mapping):
        keys = list(batch)
        has_misnamed_mask = "attention_mask" not in keys and "mask" in str(keys).lower()
        if "x" not in keys or has_misnamed_mask:
            raise ValueError(f"a loader must yield {_FORMS}, but it gave the keys {keys}")
        return batch["x"], batch.get("attention_mask")
    if isinstance(batch, list | tuple):
        if len(batch) not in (1, 2):
            raise ValueError(f"a loader must yield {_FORMS}, but it gave {len(batch)} parts")
        return batch[0], None
    return batch, None
