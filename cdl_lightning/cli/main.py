"""The entry point of ``cdl``. A command's code is imported only when that command runs."""

import argparse
import gc
import importlib
import io
import sys
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from cdl_lightning.base.files import output_file
from cdl_lightning.cli import signals
from cdl_lightning.cli.arguments import build_parser

# Importing makes many objects and no garbage, so the collector waits for this many new ones.
_OBJECTS_BETWEEN_COLLECTIONS = 1_000_000
# What a shell reports for a program that SIGPIPE ended.
_BROKEN_PIPE_STATUS = 141
_COMMANDS_THAT_PRINT_TABLES = ("predict", "encode", "search", "atoms")


def program() -> None:
    """Run ``main`` in a process of its own, whose garbage collector is tuned for a quick start."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    main()
    # The search for garbage on the way out takes a second, and is skipped. It must run if torch has
    # imported Triton, which reports whatever is left as leaked.
    if "triton" not in sys.modules:
        gc.freeze()


def main(argv: Sequence[str] | None = None) -> None:
    """Run one command. Bad input ends it with one message and a non-zero status.

    Args:
        argv: The arguments after ``cdl``; by default those of this process.
    """
    if argv is None:
        argv = sys.argv[1:]
    try:
        with (
            signals.handled_by(signals.stop),
            warnings.catch_warnings(action="default", category=UserWarning),
        ):
            warnings.showwarning = _print_warning
            _run(list(argv))
    except BrokenPipeError:  # The reader of the output, such as `head`, has closed it.
        sys.stderr.close()
        sys.exit(_BROKEN_PIPE_STATUS)
    except (ValueError, OSError, argparse.ArgumentError) as error:
        sys.exit(f"cdl: error: {error}")


def _print_warning(message: Warning | str, *_: object, **__: object) -> None:
    """Print a warning's text alone, without the file and the line that raised it."""
    print(message, file=sys.stderr)


def _run(argv: list[str]) -> None:
    command_name = argv[0] if argv else None
    _set_output_encoding(command_name)
    if command_name == "fit":  # LightningCLI parses its arguments.
        from cdl_lightning.cli.fit import fit

        fit(argv[1:])
        return

    options = build_parser().parse_args(argv or ["--help"])
    module = importlib.import_module(f"cdl_lightning.cli.{options.module}")
    command = getattr(module, options.command)
    with ExitStack() as locks:
        if not options.claims_its_output:
            inputs = filter(None, [options.data, getattr(options, "paired", None)])
            locks.enter_context(output_file(options.out, options.overwrite, *map(Path, inputs)))
        command(options)


def _set_output_encoding(command_name: str | None) -> None:
    """Print tables in UTF-8, and other text in the terminal's encoding, with escapes if need be."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        encoding = "utf-8" if command_name in _COMMANDS_THAT_PRINT_TABLES else None
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")
