"""``cdl test``: the scores of a saved model on new rows."""

import json
import sys
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from cdl_lightning import reading
from cdl_lightning.base.files import atomic, output_file
from cdl_lightning.cli.apply import new_blocks
from cdl_lightning.cli.tables import layout_of
from cdl_lightning.model import storage
from cdl_lightning.report.summary import shown


def test(options: Namespace) -> None:
    with output_file(options.out, options.overwrite, Path(options.data)):
        model, path = storage.load(options.model), options.data
        layout = replace(layout_of(options), label=options.label, with_labels=True)
        if windowing := getattr(model.head, "windowing", None):
            from cdl_lightning.jobs.recordings.reading import is_recording, read_recording

            recording = read_recording(path, layout_of(options), windowing)
            layout = replace(layout, schema=recording.channels, id=recording.channels.id_column)
            labels = None if is_recording(path) else reading.read(path, layout).labels
            scores = model.evaluate(recording, labels)
        else:
            (block,) = new_blocks(model, path, layout, whole=True)
            scores, labels = model.evaluate(block, block.labels), block.labels
        if labels is None:
            print(f"{path} has no labels; name their column with --data.label.", file=sys.stderr)
        for name, value in scores.items():
            print(f"{name:<24}{_in_words(value)}")
        if options.out:
            with atomic(options.out) as draft:
                draft.write_text(json.dumps(scores, indent=2) + "\n", encoding="utf-8")


def _in_words(value: float | dict[str, float]) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{shown(name)}: {share:.3f}" for name, share in value.items())
    return f"{value:,}" if isinstance(value, int) else f"{value:.4f}"
