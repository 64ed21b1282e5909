"""Full float32 on a GPU, where TF32's rounding would pass for a residual to explain."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from cdl_lightning.base.tensors import is_traced

# The settings belong to the process, so one thread at a time changes them and puts them back.
_SETTINGS = threading.RLock()


@contextmanager
def full_float32(like: Tensor) -> Iterator[None]:
    """Turns TF32 off for products and convolutions on the device of ``like``, and then back on."""
    with ExitStack() as restore:
        if like.is_cuda and not is_traced():
            restore.enter_context(_SETTINGS)
            _turn_off_for_products(restore)
            _turn_off_for_convolutions(restore)
        yield


# Torch has had two sets of flags since 2.9, and raises an error where they disagree. So each
# function uses the older flags, which keep both sets in step, unless the program uses the newer.


def _turn_off_for_products(restore: ExitStack) -> None:
    matmul = torch.backends.cuda.matmul
    try:
        precision = torch.get_float32_matmul_precision()
    except RuntimeError:
        return _set(restore, matmul, "fp32_precision", "ieee")
    if precision == "medium":
        restore.callback(torch.set_float32_matmul_precision, precision)
    if precision != "highest":
        _set(restore, matmul, "allow_tf32", False)


def _turn_off_for_convolutions(restore: ExitStack) -> None:
    cudnn = torch.backends.cudnn
    try:
        is_on = cudnn.allow_tf32
    except RuntimeError:
        return _set(restore, cudnn.conv, "fp32_precision", "ieee")  # type: ignore[attr-defined]
    if is_on:
        _set(restore, cudnn, "allow_tf32", False)


def _set(restore: ExitStack, flags: object, name: str, value: object) -> None:
    restore.callback(setattr, flags, name, getattr(flags, name))
    setattr(flags, name, value)
