"""How the commands that take a model are told to read a file."""

from argparse import Namespace

from cdl_lightning.reading import Layout


def layout_of(options: Namespace) -> Layout:
    given = {n: getattr(options, n) for n in ("id", "key", "samples", "decimal", "encoding")}
    header = options.header and options.header == "true"
    return Layout(**given, header=header, ignore=getattr(options, "ignore", None) or ())
