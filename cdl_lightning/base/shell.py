"""Commands that are printed for the user to paste into this system's shell."""

import re
import shlex
import sys
from collections.abc import Iterable

_PLAIN_ON_WINDOWS = re.compile(r"[\w+:./\\-]+")
# A Windows program reads backslashes as escapes only where a quote follows them.
_BACKSLASHES_BEFORE_QUOTE = re.compile(r'(\\+)(?="|\Z)')


def quote(argument: str) -> str:
    """The argument as one word, for a POSIX shell or on Windows for cmd.exe."""
    if sys.platform == "win32":
        # cmd.exe expands %NAME% even inside quotes, so each % is escaped outside them.
        parts = [_quote_for_windows(part) if part else "" for part in argument.split("%")]
        return "^%".join(parts) or '""'
    return shlex.quote(argument)


def join(arguments: Iterable[str]) -> str:
    return " ".join(map(quote, arguments))


def _quote_for_windows(text: str) -> str:
    """A quote inside the text is doubled, since cmd.exe would take \\" for the closing one."""
    if _PLAIN_ON_WINDOWS.fullmatch(text):
        return text
    escaped = _BACKSLASHES_BEFORE_QUOTE.sub(r"\1\1", text).replace('"', '""')
    return f'"{escaped}"'
