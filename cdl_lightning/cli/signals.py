"""What Ctrl-C and SIGTERM do to a command."""

from __future__ import annotations

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


def stop(number: int, frame: Any) -> None:
    """Unwinds the command, which removes its drafts, and gives the shell's usual status."""
    sys.exit(128 + number)


@contextmanager
def handled_by(handler: Callable[[int, Any], None] | signal.Handlers) -> Iterator[None]:
    is_main = threading.current_thread() is threading.main_thread()
    earlier = {n: signal.signal(n, handler) for n in (signal.SIGINT, signal.SIGTERM) if is_main}
    try:
        yield
    finally:
        for number, old in earlier.items():
            signal.signal(number, old)
