"""The loss of one step of pretraining, with a Trainer and without one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from cdl_lightning.base.codes import Codes
from cdl_lightning.base.ranks import ALONE, Ranks
from cdl_lightning.base.tensors import unit_rows, working_dtype
from cdl_lightning.coders import Coder
from cdl_lightning.dictionary.layer import DictionaryLayer
from cdl_lightning.training.losses import nt_xent, reconstruction_loss
from cdl_lightning.training.negatives import Negatives
from cdl_lightning.training.pretraining import Pretraining
from cdl_lightning.training.views import Pairs

Forward = Callable[[Tensor, Tensor | None], Tensor]
"""From views and their mask to dense codes."""


@dataclass(eq=False)
class LayerCall:
    """What went through the layer in one call."""

    x: Tensor | None = None
    """None if ``forward`` never called the layer."""
    codes: Codes | None = None
    dense_codes: Tensor | None = None
    """These two are None unless it was a call of the layer's ``forward``."""
    dense_version: int = 0
    """The count of in-place changes that ``dense_codes`` had when they left the layer."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Objective:
    """``contrastive * NT-Xent + reconstruction * relative squared error`` of a batch of pairs."""

    layer: DictionaryLayer
    settings: Pretraining
    has_encoder: bool = False
    negatives: Negatives | None = None
    ranks: Ranks = ALONE

    def __call__(self, forward: Forward, pairs: Pairs) -> Tensor:
        coder = self.settings.coder(self.layer)
        with _coding_with(self.layer, coder), _recording(self.layer) as calls:
            codes = forward(pairs.views, pairs.mask)
        call = _main_call(calls, codes)

        terms = []
        with torch.autocast(codes.device.type, enabled=False):
            if self.settings.contrastive:
                terms.append(self.settings.contrastive * self._contrast(codes, pairs, call))
            if self.settings.reconstruction:
                terms.append(self.settings.reconstruction * self._reconstruction(pairs, call))
            return sum(terms[1:], start=terms[0])

    def _contrast(self, codes: Tensor, pairs: Pairs, call: LayerCall) -> Tensor:
        temperature = self.settings.temperature
        loss = self._nt_xent(_compact_if_unchanged(codes, call))
        if self.negatives is not None:
            # The memory's keys come from the layer alone, so they meet the layer's own codes.
            layer_codes = codes if call.codes is None else call.codes.to_dense()
            memory_loss = self.negatives(
                self.layer,
                self._at_layer(pairs, call),
                unit_rows(layer_codes.to(working_dtype(codes.dtype))),
                self.ranks.gather,
                temperature,
                self.settings.coder(self.layer),
            )
            loss = (loss + memory_loss) / 2
        if self.has_encoder:  # Two codes that share no atom would give it no gradient.
            loss = loss + self._nt_xent(self._at_layer(pairs, call).views.to(loss))
        return loss

    def _nt_xent(self, both_views: Tensor | Codes) -> Tensor:
        n_samples = len(both_views) // 2
        if n_samples * self.ranks.size == 1:  # A loader's last batch may have no negatives.
            values = both_views.values if isinstance(both_views, Codes) else both_views
            return 0 * values.sum()
        first, second = _halves(both_views)
        return nt_xent(first, second, self.settings.temperature, ranks=self.ranks)

    def _reconstruction(self, pairs: Pairs, call: LayerCall) -> Tensor:
        x, mask, _ = self._at_layer(pairs, call)
        codes = call.codes or self.layer.encode(x, mask)
        return reconstruction_loss(x, mask, codes, self.layer.atoms)

    def _at_layer(self, pairs: Pairs, call: LayerCall) -> Pairs:
        """The views as they reached the layer."""
        if call.x is None:
            raise ValueError("forward must call the layer, since the loss needs the layer's input")
        return pairs._replace(views=call.x, mask=None if self.has_encoder else pairs.mask)


@contextmanager
def _coding_with(layer: DictionaryLayer, coder: Coder) -> Iterator[None]:
    usual_coder = layer.coder
    layer.coder = coder
    try:
        yield
    finally:
        layer.coder = usual_coder


@contextmanager
def _recording(layer: DictionaryLayer) -> Iterator[list[LayerCall]]:
    calls: list[LayerCall] = []

    def record_input(_: nn.Module, inputs: tuple[Tensor]) -> None:
        calls.append(LayerCall(x=inputs[0]))

    def record_codes(_: nn.Module, inputs: tuple[Codes], output: Tensor) -> None:
        call = calls[-1]
        (call.codes,) = inputs
        call.dense_codes = output
        if not output.is_inference():
            call.dense_version = output._version

    with (
        layer.entry.register_forward_pre_hook(record_input),
        layer.to_dense.register_forward_hook(record_codes),
    ):
        yield calls


def _main_call(calls: list[LayerCall], codes: Tensor) -> LayerCall:
    """The call that gave ``codes``; or if those were changed, the first that can have led to them.

    A ``forward`` may call the layer again, to look at a residual or at a few codes.
    """
    dense_calls = [call for call in calls if call.dense_codes is not None]
    returned = [call for call in dense_calls if call.dense_codes is codes]
    trained = [call for call in dense_calls if call.codes and call.codes.values.requires_grad]
    return next(iter(returned or trained or dense_calls or calls), LayerCall())


def _compact_if_unchanged(codes: Tensor, call: LayerCall) -> Tensor | Codes:
    """The compact form of ``codes``, if they are the layer's own output; NT-Xent is then faster.

    A ``forward`` or a hook may have replaced that output, changed it in place, or asked for its
    gradient. The zeros then matter too, so the codes stay dense.
    """
    if call.codes is None or codes is not call.dense_codes:
        return codes
    if codes.is_inference():  # It keeps no count of its changes.
        is_changed = not torch.equal(codes, call.codes.to_dense())
    else:  # Torch has no public way to ask these, and reading every entry would slow the step.
        is_changed = codes._version != call.dense_version or bool(codes._backward_hooks)
    return codes if is_changed or codes.retains_grad else call.codes


def _halves(codes: Tensor | Codes) -> list[Tensor] | list[Codes]:
    if isinstance(codes, Tensor):
        return list(codes.chunk(2))
    halves = zip(codes.indices.chunk(2), codes.values.chunk(2), strict=True)
    return [Codes(indices, values, codes.n_atoms) for indices, values in halves]
