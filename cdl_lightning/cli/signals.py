"""What Ctrl-C and SIGTERM do to a command."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_received: list[int] = []


def stop(number: int, frame: Any) -> None:
    """Unwinds the command, which removes its drafts, and gives the shell's usual status."""
    _received.append(number)
    sys.exit(128 + number)


@contextmanager
def handled_by(handler: Callable[[int, Any], None] | signal.Handlers) -> Iterator[None]:
    """Python discards an exit that is raised in a finaliser, so the signal is then sent again."""
    is_main = threading.current_thread() is threading.main_thread()
    hook, timers = sys.unraisablehook, []

    def resend(discarded: Any) -> None:
        if not (_received and discarded.exc_type is SystemExit):
            return hook(discarded)
        timers.append(threading.Timer(0.05, signal.raise_signal, _received[-1:]))
        timers[-1].start()

    earlier = {n: signal.signal(n, handler) for n in (signal.SIGINT, signal.SIGTERM) if is_main}
    sys.unraisablehook = resend if is_main else hook
    try:
        yield
    finally:
        for timer in timers:
            timer.cancel()
        sys.unraisablehook = hook
        for number, old in earlier.items():
            signal.signal(number, old)
        if _received and handler is stop:  # Whatever caught the exit, the status reports it.
            status, _received[:] = 128 + _received[0], []
            sys.exit(status)
