"""The arguments of every command but ``fit``. A command's code is imported only when it runs."""

import argparse
import gc
import importlib
import io
import sys
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from cdl_lightning import __version__
from cdl_lightning.base.files import output_file
from cdl_lightning.cli import signals

_TABLE = "a .csv, .tsv, .xlsx or .parquet file; by default standard output"
_EXAMPLES = """examples:
  cdl fit --data.path wine.csv --data.label cultivar --data.id id --out runs/wine
  cdl predict runs/wine new.csv --out predictions.csv
  cdl test runs/wine labelled.csv
  cdl index vectors.parquet --out index.safetensors
  cdl denoise noisy.png --out clean.png"""


def program() -> None:
    """``main`` in a process of its own, which may tune the interpreter for a quick start."""
    gc.set_threshold(100_000)  # Importing makes many objects, and no garbage.
    main()
    # A prediction is short, and skips the search for garbage on the way out. Training must not:
    # it makes torch import Triton, which reports whatever is left as leaked.
    if sys.argv[1:2] == ["predict"]:
        gc.freeze()


def main(argv: Sequence[str] | None = None) -> None:
    argv = list(sys.argv[1:] if argv is None else argv)
    try:
        with (
            signals.handled_by(signals.stop),
            warnings.catch_warnings(action="default", category=UserWarning),
        ):
            warnings.showwarning = lambda message, *_, **__: print(message, file=sys.stderr)
            _run(argv)
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        sys.stderr.close()
        sys.exit(141)
    except (ValueError, OSError, argparse.ArgumentError) as error:
        sys.exit(f"cdl: error: {error}")


def _run(argv: list[str]) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Answers are UTF-8; a summary need only be read.
        is_table = argv[:1] in (["predict"], ["encode"], ["search"], ["atoms"])
        sys.stdout.reconfigure(encoding="utf-8" if is_table else None, errors="backslashreplace")
    if argv[:1] == ["fit"]:
        from cdl_lightning.cli.fit import fit

        return fit(argv[1:])
    options = _parser().parse_args(argv or ["--help"])
    module = importlib.import_module(f"cdl_lightning.cli.{options.module}")
    with ExitStack() as held:
        if options.module == "apply":  # The others claim outputs that depend on their options.
            held.enter_context(output_file(options.out, options.overwrite, Path(options.data)))
        getattr(module, options.command)(options)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="cdl",
        description="Classifiers, clusters, detectors and features from a learned dictionary.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    commands.add_parser("fit", help="train on a file, and write a model and a report")

    predict = _apply_command(commands, "predict", "write labels, clusters or anomalies")
    predict.add_argument("--data.time", "--time", dest="id", help="a recording's column of times")
    details = "add each class's probability, or each column's share; for a recording, every step"
    predict.add_argument("--details", action="store_true", help=details)
    top = "only the N most unusual rows or stretches, or the N likeliest of --class, ranked"
    predict.add_argument("--top", type=int, metavar="N", help=top)
    predict.add_argument("--class", dest="ranked_class", metavar="NAME", help="default: the rarest")
    predict.add_argument("--reasons", action="store_true", help="name the weightiest columns")
    predict.add_argument("--state", type=Path, help="continue a recording, and keep its state here")
    test = _apply_command(commands, "test", "score a model on new, labelled rows", "a .json file")
    test.add_argument("--data.label", "--label", dest="label", help="by default as in training")
    test.add_argument("--data.time", "--time", dest="id", help="a recording's column of times")
    encode = _apply_command(commands, "encode", "write sparse codes (.npz: a SciPy matrix)")
    for command in (predict, encode):
        command.add_argument("--keep", metavar="COLUMNS", help="copy these input columns, as a,b")
    encode.add_argument("--dense", action="store_true", help="write a column for each atom")

    atoms = _apply_command(commands, "atoms", "show each atom's strongest rows (.html: pictures)")
    atoms.add_argument("--text", metavar="COLUMN", help="the column that shows a row")
    atoms.add_argument("--top", type=int, default=5, metavar="N", help="rows an atom (default: 5)")
    _search_commands(commands)

    denoise = _restore_command(commands, "denoise", "remove noise from an image or a sound")
    denoise.add_argument("--sigma", type=float, help="in the file's units; by default estimated")
    inpaint = _restore_command(commands, "inpaint", "fill in missing pixels or samples")
    known = "same size: white (or 1) where known, black where not"
    inpaint.add_argument("--mask", type=Path, required=True, help=known)
    compress = _restore_command(commands, "compress", "keep a few coefficients; report PSNR")
    compress.add_argument("--sparsity", type=int, default=8, help="for each block (default: 8)")
    return parser


def _apply_command(
    commands: argparse._SubParsersAction, name: str, purpose: str, out: str = _TABLE
) -> argparse.ArgumentParser:
    command = commands.add_parser(name, help=purpose, description=purpose)
    command.set_defaults(module="apply")
    command.add_argument("model", type=Path, help="a run folder or a model file")
    _add_data(command, "new rows", out)
    return command


def _search_commands(commands: argparse._SubParsersAction) -> None:
    index = commands.add_parser("index", help="store vectors in a few bytes each, for cdl search")
    _add_data(index, "the vectors", "the index, such as index.safetensors", required=True)
    index.add_argument("--bytes", "--bytes-per-row", type=int, help="of each row (default: 32)")
    index.add_argument("--add", action="store_true", help="add to the index in --out")
    search = commands.add_parser("search", help="write each query's nearest rows in an index")
    search.add_argument("index", type=Path, help="from cdl index")
    _add_data(search, "the queries")
    search.add_argument("--k", "-k", type=int, default=10, help="matches a query (default: 10)")
    search.add_argument("--rerank", metavar="FILE", help="the original vectors, for true cosines")
    for command in (index, search):
        command.set_defaults(module="search")
        command.add_argument("--data.ignore", "--ignore", dest="ignore", help="columns to omit")


def _add_data(
    command: argparse.ArgumentParser, what: str, out: str = _TABLE, required: bool = False
) -> None:
    command.add_argument("data", help=f"{what}, in any format that fit reads")
    command.add_argument("--out", type=Path, required=required, help=out)
    command.add_argument("--overwrite", action="store_true", help="replace --out if it exists")
    for option, meaning, choices in (
        ("id", "the column to copy as ids; by default as in training, or one called id", None),
        ("key", "the array of features in an .npz or .mat file", None),
        ("samples", "whether an array's samples are its rows or its columns", ("rows", "columns")),
        ("decimal", "the decimal mark", (".", ",")),
        ("encoding", "the text's encoding", None),
        ("header", "whether a text table has a header", ("true", "false")),
    ):
        names = f"--data.{option}", f"--{option}"
        command.add_argument(*names, dest=option, help=meaning, choices=choices)


def _restore_command(
    commands: argparse._SubParsersAction, name: str, purpose: str
) -> argparse.ArgumentParser:
    command = commands.add_parser(name, help=purpose, description=purpose)
    command.set_defaults(module="restore")
    command.add_argument("input", type=Path, help="an image, a WAV file or an .npy array")
    command.add_argument("--out", type=Path, help="by default beside the input, with a longer name")
    kinds = "a basis such as dct or dct+haar, a run folder or a model file; by default learned"
    command.add_argument("--dictionary", help=kinds)
    command.add_argument("--patch", type=int, help="its side (8), or its length in a sound (64)")
    command.add_argument("--overwrite", action="store_true", help="replace --out if it exists")
    return command
