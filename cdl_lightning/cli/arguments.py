"""The arguments of every command but ``fit``.

Each command also sets two options that the user cannot:

- ``module`` names the file of this package that has a function with the command's name.
- ``claims_its_output`` is True if that function locks and checks its own output file, since the
  file or the right to replace it depends on other options. Otherwise ``main`` claims ``--out``.
"""

from argparse import ArgumentParser, RawDescriptionHelpFormatter, _SubParsersAction
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

from cdl_lightning import __version__

_Commands: TypeAlias = "_SubParsersAction[ArgumentParser]"

_TABLE_HELP = "a .csv, .tsv, .xlsx or .parquet file; by default standard output"
_OVERWRITE_HELP = "replace --out if it exists"
_TIME_HELP = "the column of times, of a recording or of sequences"
_KEEP_HELP = "copy these input columns, as a,b"
_IGNORE_HELP = "columns to omit"
_EXAMPLES = """examples:
  cdl fit --data.path wine.csv --data.label cultivar --data.id id --out runs/wine
  cdl predict runs/wine new.csv --out predictions.csv
  cdl test runs/wine labelled.csv
  cdl index vectors.parquet --out index.safetensors
  cdl denoise noisy.png --out clean.png"""


def build_parser() -> ArgumentParser:
    """The parser of ``cdl``. It lists ``fit`` only for the sake of ``--help``."""
    parser = ArgumentParser(
        prog="cdl",
        description="Classifiers, clusters, detectors and features from a learned dictionary.",
        epilog=_EXAMPLES,
        formatter_class=RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    commands.add_parser("fit", help="train on a file, and write a model and a report")
    _add_predict(commands)
    _add_accept(commands)
    _add_test(commands)
    _add_encode(commands)
    _add_atoms(commands)
    _add_index(commands)
    _add_search(commands)
    _add_restoration_commands(commands)
    return parser


def _add_predict(commands: _Commands) -> None:
    purpose = "write labels, clusters or anomalies"
    command = _add_model_command(commands, "predict", purpose, module="predict")
    _add_reading_option(command, "time", _TIME_HELP)
    command.add_argument(
        "--details",
        action="store_true",
        help="add each class's probability, or each column's share; for a recording, every step",
    )
    command.add_argument(
        "--top",
        type=int,
        metavar="N",
        help="only the N most unusual rows or stretches, or the N likeliest of --class, ranked",
    )
    command.add_argument("--class", dest="ranked_class", metavar="NAME", help="default: the rarest")
    command.add_argument("--reasons", action="store_true", help="name the weightiest columns")
    command.add_argument("--state", type=Path, help="continue a recording, and keep its state here")
    command.add_argument("--keep", metavar="COLUMNS", help=_KEEP_HELP)


def _add_accept(commands: _Commands) -> None:
    purpose = "take a watcher's ongoing alarms as usual, or else its latest"
    command = commands.add_parser("accept", help=purpose, description=purpose)
    command.set_defaults(module="series", claims_its_output=True)
    command.add_argument("model", type=Path, help="a run folder or a model file")
    command.add_argument("--state", type=Path, required=True, help="as given to cdl predict")
    command.add_argument("--channel", metavar="NAME", help="only this channel's alarm")


def _add_test(commands: _Commands) -> None:
    purpose = "score a model on new, labelled rows"
    out_help = "a .json, .csv, .tsv, .xlsx or .parquet file"
    command = _add_model_command(commands, "test", purpose, module="score", out_help=out_help)
    _add_reading_option(command, "label", "by default as in training")
    _add_reading_option(command, "paired", "the rows' partners, which the codes should find")
    _add_reading_option(command, "time", _TIME_HELP)


def _add_encode(commands: _Commands) -> None:
    purpose = "write sparse codes (.npz: a SciPy matrix)"
    command = _add_model_command(commands, "encode", purpose, module="encode")
    command.add_argument("--keep", metavar="COLUMNS", help=_KEEP_HELP)
    command.add_argument("--dense", action="store_true", help="write a column for each atom")


def _add_atoms(commands: _Commands) -> None:
    purpose = "show each atom's strongest rows (.html: pictures)"
    command = _add_model_command(commands, "atoms", purpose, module="atoms")
    command.add_argument("--text", metavar="COLUMN", help="the column that shows a row")
    command.add_argument(
        "--top", type=int, default=5, metavar="N", help="rows an atom (default: 5)"
    )


def _add_model_command(
    commands: _Commands, name: str, purpose: str, module: str, out_help: str = _TABLE_HELP
) -> ArgumentParser:
    """Add a command that applies a saved model to the rows of a file."""
    command = commands.add_parser(name, help=purpose, description=purpose)
    command.set_defaults(module=module, claims_its_output=False)
    command.add_argument("model", type=Path, help="a run folder or a model file")
    _add_input_and_output(command, "new rows", out_help)
    return command


def _add_index(commands: _Commands) -> None:
    command = commands.add_parser("index", help="store vectors in a few bytes each, for cdl search")
    command.set_defaults(module="search", claims_its_output=True)
    out_help = "the index, such as index.safetensors"
    _add_input_and_output(command, "the vectors", out_help, requires_out=True)
    command.add_argument("--bytes", "--bytes-per-row", type=int, help="of each row (default: 32)")
    _add_reading_option(command, "paired", "queries, of which row i should find row i")
    command.add_argument("--model", type=Path, help="a run whose atoms and preprocessing to use")
    command.add_argument("--add", action="store_true", help="add to the index in --out")
    _add_reading_option(command, "ignore", _IGNORE_HELP)


def _add_search(commands: _Commands) -> None:
    command = commands.add_parser("search", help="write each query's nearest rows in an index")
    command.set_defaults(module="search", claims_its_output=True)
    command.add_argument("index", type=Path, help="from cdl index")
    _add_input_and_output(command, "the queries", _TABLE_HELP)
    command.add_argument("--k", "-k", type=int, default=10, help="matches a query (default: 10)")
    command.add_argument("--rerank", metavar="FILE", help="the original vectors, for true cosines")
    _add_reading_option(command, "ignore", _IGNORE_HELP)


def _add_input_and_output(
    command: ArgumentParser, contents: str, out_help: str, requires_out: bool = False
) -> None:
    """Add the input file, which holds ``contents``, the options for reading it, and ``--out``."""
    command.add_argument("data", help=f"{contents}, in any format that fit reads")
    command.add_argument("--out", type=Path, required=requires_out, help=out_help)
    command.add_argument("--overwrite", action="store_true", help=_OVERWRITE_HELP)

    id_help = "the column to copy as ids; by default as in training, or one called id"
    samples_help = "whether an array's samples are its rows or its columns"
    header_help = "whether a text table has a header"
    _add_reading_option(command, "id", id_help)
    _add_reading_option(command, "key", "the array of features in an .npz or .mat file")
    _add_reading_option(command, "samples", samples_help, choices=("rows", "columns"))
    _add_reading_option(command, "decimal", "the decimal mark", choices=(".", ","))
    _add_reading_option(command, "encoding", "the text's encoding")
    _add_reading_option(command, "header", header_help, choices=("true", "false"))
    # ``layout_of`` reads these as well, though only some commands offer them.
    command.set_defaults(ignore=None, keep=None, time=None)


def _add_reading_option(
    command: ArgumentParser,
    name: str,
    meaning: str,
    choices: Sequence[str] | None = None,
) -> None:
    """Add an option that can be spelled ``--data.NAME``, as in ``cdl fit``, or ``--NAME``."""
    spellings = f"--data.{name}", f"--{name}"
    command.add_argument(*spellings, dest=name, help=meaning, choices=choices)


def _add_restoration_commands(commands: _Commands) -> None:
    denoise = _add_restoration(commands, "denoise", "remove noise from an image or a sound")
    denoise.add_argument("--sigma", type=float, help="in the file's units; by default estimated")

    inpaint = _add_restoration(commands, "inpaint", "fill in missing pixels or samples")
    mask_help = "same size: white (or 1) where known, black where not"
    inpaint.add_argument("--mask", type=Path, required=True, help=mask_help)

    volume_help = "the .npy array is (depth, height, width), perhaps with channels last"
    for command in (denoise, inpaint):
        command.add_argument("--volume", action="store_true", help=volume_help)

    compress = _add_restoration(commands, "compress", "keep a few coefficients; report PSNR")
    compress.add_argument("--sparsity", type=int, default=8, help="for each block (default: 8)")


def _add_restoration(commands: _Commands, name: str, purpose: str) -> ArgumentParser:
    """Add a command that turns one image or sound into another."""
    command = commands.add_parser(name, help=purpose, description=purpose)
    command.set_defaults(module="restore", claims_its_output=True)
    command.add_argument("input", type=Path, help="an image, a sound or an .npy array")
    command.add_argument("--out", type=Path, help="by default beside the input, with a longer name")
    command.add_argument(
        "--dictionary",
        help="a basis such as dct or dct+haar, a run folder or a model file; by default learned",
    )
    patch_help = "its side (8, or 4 in a volume), or its length in a sound (64)"
    command.add_argument("--patch", type=int, help=patch_help)
    command.add_argument("--overwrite", action="store_true", help=_OVERWRITE_HELP)
    return command
