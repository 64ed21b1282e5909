"""``cdl predict`` for repeated patterns: a line for each event of a recording."""

import sys
from argparse import Namespace
from collections.abc import Iterator

import numpy as np
from numpy import ndarray

from cdl_lightning.cli.tables import Line, layout_of, write_answers
from cdl_lightning.jobs.patterns.head import CodedRecording, PatternHead
from cdl_lightning.model.model import Model


def predict(model: Model, options: Namespace) -> None:
    """Write the events in time order, or with ``--top`` the largest ones, largest first."""
    for name in ("details", "reasons", "keep", "key", "samples"):
        if getattr(options, name):
            raise ValueError(f"a model of patterns does not use --{name}; leave it out")
    if model.input_kind == "images":
        raise ValueError(
            f"{options.model} holds patterns of images: in Python, cdl.load(path).events(images) "
            "finds their events"
        )
    head = model.require(PatternHead)
    coded = head.code(head.read_recording(options.data, layout_of(options)))
    events = coded.signal.events
    order = np.arange(len(events))
    if options.top:
        order = np.argsort(-abs(events.amplitudes), kind="stable")[: options.top]
    write_answers(options.out, _event_lines(head, coded, order))

    for note in coded.notes():
        print(note, file=sys.stderr)
    if not len(events):
        print(f"{options.data} has no event of the model's patterns.", file=sys.stderr)


def _event_lines(head: PatternHead, coded: CodedRecording, order: ndarray) -> Iterator[Line]:
    """The header, and these events with the times of their first, largest and last samples."""
    events = coded.signal.events
    starts = events.starts[order]
    atom_indices = events.atom_indices[order]
    peak_offsets = np.square(head.learned.atoms).sum(1).argmax(1)
    steps = np.column_stack(
        [starts, starts + peak_offsets[atom_indices], starts + head.atom_length - 1]
    )
    steps = steps.clip(0, coded.recording.grid_length - 1)
    is_end = np.tile([False, False, True], len(steps))
    written_times = coded.recording.written_times_at(steps.ravel(), round_down=is_end)
    times = np.array([str(time) for time in written_times], object).reshape(steps.shape)

    yield "start", "peak", "end", "atom", "amplitude"
    yield from zip(*times.T, atom_indices.tolist(), events.amplitudes[order].tolist(), strict=True)
