"""Full float32 on a GPU, where TF32's rounding would pass for a residual to explain.

Torch has had two sets of flags for TF32 since 2.9, and raises an error where they disagree.
Setting an older flag keeps both sets in step, so we use those. If reading an older flag raises
that error, the program has set the newer ones, and we do so too.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from cdl_lightning.base.tensors import is_traced

# The flags belong to the process, so one thread at a time changes them and puts them back.
_FLAGS_LOCK = threading.RLock()


@contextmanager
def full_float32(like: Tensor) -> Iterator[None]:
    """Turn TF32 off for products and convolutions within the block, if ``like`` is on a GPU."""
    with ExitStack() as restore:
        if like.is_cuda and not is_traced():
            restore.enter_context(_FLAGS_LOCK)
            _turn_off_for_products(restore)
            _turn_off_for_convolutions(restore)
        yield


def _turn_off_for_products(restore: ExitStack) -> None:
    """Turn TF32 off for matrix products, until ``restore`` closes."""
    matmul = torch.backends.cuda.matmul
    try:
        precision = torch.get_float32_matmul_precision()
    except RuntimeError:  # The program uses the newer flags.
        _set_temporarily(restore, matmul, "fp32_precision", "ieee")
        return
    if precision == "medium":  # Putting ``allow_tf32`` back would give only "high".
        restore.callback(torch.set_float32_matmul_precision, precision)
    if precision != "highest":
        _set_temporarily(restore, matmul, "allow_tf32", False)


def _turn_off_for_convolutions(restore: ExitStack) -> None:
    """Turn TF32 off for cuDNN's convolutions, until ``restore`` closes."""
    cudnn = torch.backends.cudnn
    try:
        allows_tf32 = cudnn.allow_tf32
    except RuntimeError:  # The program uses the newer flags.
        _set_temporarily(restore, cudnn.conv, "fp32_precision", "ieee")  # type: ignore[attr-defined]
        return
    if allows_tf32:
        _set_temporarily(restore, cudnn, "allow_tf32", False)


def _set_temporarily(restore: ExitStack, flags: object, name: str, value: object) -> None:
    """Set an attribute of ``flags``, and put its old value back when ``restore`` closes."""
    restore.callback(setattr, flags, name, getattr(flags, name))
    setattr(flags, name, value)
