"""What Ctrl-C and SIGTERM do to a command."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

Handler = Callable[[int, FrameType | None], None] | signal.Handlers

# A shell reports this plus the signal's number as the status of a program that a signal ended.
_SIGNAL_STATUS_OFFSET = 128
_SECONDS_BEFORE_RESENDING = 0.05

# The numbers of the signals that ``stop`` has handled during the present command.
_received_signals: list[int] = []


def stop(number: int, frame: FrameType | None) -> None:
    """A handler that raises SystemExit, so that the command unwinds and removes its drafts."""
    _received_signals.append(number)
    sys.exit(_SIGNAL_STATUS_OFFSET + number)


@contextmanager
def handled_by(handler: Handler) -> Iterator[None]:
    """Give SIGINT and SIGTERM to ``handler`` within the block, if this is the main thread.

    If the handler is ``stop`` and a signal arrived, the block ends with that signal's exit status,
    even if some library has caught the SystemExit.
    """
    try:
        with ExitStack() as restorers:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    previous_handler = signal.signal(number, handler)
                    restorers.callback(signal.signal, number, previous_handler)
                restorers.enter_context(_resending_lost_signals())
            yield
    finally:
        if _received_signals and handler is stop:
            first_signal = _received_signals[0]
            _received_signals.clear()
            sys.exit(_SIGNAL_STATUS_OFFSET + first_signal)


@contextmanager
def _resending_lost_signals() -> Iterator[None]:
    """Send a signal again if it arrived in a finaliser, where Python discards its SystemExit."""
    previous_hook = sys.unraisablehook
    timers: list[threading.Timer] = []

    def resend(discarded: "sys.UnraisableHookArgs") -> None:
        if not _received_signals or discarded.exc_type is not SystemExit:
            previous_hook(discarded)
            return
        last_signal = _received_signals[-1]
        timer = threading.Timer(_SECONDS_BEFORE_RESENDING, signal.raise_signal, [last_signal])
        timers.append(timer)
        timer.start()

    sys.unraisablehook = resend
    try:
        yield
    finally:
        for timer in timers:
            timer.cancel()
        sys.unraisablehook = previous_hook
