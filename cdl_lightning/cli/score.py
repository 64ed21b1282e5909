"""``cdl test``: a saved model's scores on new rows, against their labels if they have any."""

import json
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping
from dataclasses import replace

from cdl_lightning import reading
from cdl_lightning.base.files import atomic
from cdl_lightning.cli.new_rows import read_blocks
from cdl_lightning.cli.tables import Line, layout_of, names_a_table, write_answers
from cdl_lightning.model import storage
from cdl_lightning.model.body import UserInput
from cdl_lightning.model.heads import EventHead, WatchingHead
from cdl_lightning.model.model import Model


def test(options: Namespace) -> None:
    """Print the scores, and with ``--out`` also write them, as JSON or as a table."""
    out = options.out
    if out and out.suffix.lower() != ".json" and not names_a_table(out):
        raise ValueError(f"{out}: name the scores' file .json, .csv, .tsv, .xlsx or .parquet")
    model = storage.load(options.model)
    if isinstance(model.head, EventHead):
        raise ValueError(f"{options.model} holds repeated patterns, for cdl predict alone")
    samples, labels = _read_samples_and_labels(model, options)
    scores = model.evaluate(samples, labels, options.paired)
    if labels is None and options.paired is None:
        advice = "name their column with --data.label"
        print(f"{options.data} has no labels; {advice}.", file=sys.stderr)

    for name, score in scores.items():
        print(f"{name:<29}{_format_score(score)}")
    if out and names_a_table(out):
        write_answers(out, _score_lines(scores))
    elif out:
        with atomic(out) as draft:
            draft.write_text(json.dumps(scores, indent=2) + "\n", encoding="utf-8")


def _score_lines(scores: Mapping[str, float | dict[str, float]]) -> Iterator[Line]:
    """A header, and a line for each score. A measure such as recall has one for each class."""
    yield "measure", "class", "value"
    for measure, score in scores.items():
        values = score if isinstance(score, dict) else {"": score}
        for class_name, value in values.items():
            yield measure, str(class_name), float(value)


def _read_samples_and_labels(model: Model, options: Namespace) -> tuple[UserInput, UserInput]:
    """The arguments for ``model.evaluate``. The labels are None if the file has none."""
    path = options.data
    layout = layout_of(options)
    labelled_layout = replace(layout, label=options.label, with_labels=True)
    if not isinstance(model.head, WatchingHead):
        (block,) = read_blocks(model, path, labelled_layout, whole=True)
        return block, block.labels

    from cdl_lightning.jobs.recordings.head import SeriesHead
    from cdl_lightning.jobs.recordings.reading import is_recording, read_recording

    recording = read_recording(path, layout, model.require(SeriesHead).windowing)
    if is_recording(path):  # Such a file is no table, so it has no column of labels.
        return recording, None
    channels = recording.channels
    table = reading.read(path, replace(labelled_layout, schema=channels, id=channels.id_column))
    return recording, table.labels


def _format_score(score: float | dict[str, float]) -> str:
    """A count, a measure, or a measure for each class, as text."""
    if isinstance(score, dict):
        return ", ".join(f"{name!r}: {value:.3f}" for name, value in score.items())
    if isinstance(score, int):
        return f"{score:,}"
    return f"{score:.4f}"
