"""The .ts format of sktime and aeon, which fixes the axes of its sequences."""

from dataclasses import replace

import numpy as np

from cdl_lightning.data.schema import Block
from cdl_lightning.jobs.sequences.blocks import block_of
from cdl_lightning.reading.text import TextFile


def read_ts(file: TextFile) -> Block:
    """Read the format of sktime and aeon.

    Lines such as "@classLabel true" form its header, and "#" or "%" starts a comment. Every other
    line is a sequence, such as "1,2,?:4,5,6:walk": its channels, and then its label if it has one.
    """
    header: dict[str, str] = {}
    sequences = []
    labels = []
    for line_number, line in enumerate(map(str.strip, file.lines()), 1):
        if not line or line.startswith(("#", "%")):
            continue
        if line.startswith("@"):
            key, *values = line.lower().split()
            header[key] = values[0] if values else ""
            continue

        if header.get("@timestamps") == "true" or header.get("@targetlabel") == "true":
            raise ValueError(f"{file.path}: time stamps and regression targets are not read")
        channels = line.replace("?", "nan").split(":")
        if header.get("@classlabel") == "true":
            labels.append(channels.pop().strip())
        try:
            sequences.append(np.array([channel.split(",") for channel in channels], float).T)
        except ValueError as error:
            raise ValueError(
                f"{file.path}, line {line_number}: channels must be equally long lists of numbers"
            ) from error
    if not sequences:
        raise ValueError(f"{file.path} has a header but no sequences")
    return replace(block_of(sequences, str(file.path)), labels=labels or None)
