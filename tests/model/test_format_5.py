"""Saved files of format 5 keep their answers. Never regenerate them."""

from pathlib import Path

import numpy as np
import pytest

import cdl_lightning as cdl

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.parametrize(
    ("name", "answer"),
    [
        ("table", "predict_proba"),
        ("table-clusters", "predict_proba"),
        ("graph-clusters", "predict_proba"),
        ("sequences", "predict_proba"),
        ("detector", "anomaly_score"),
        ("recording", "anomaly_score"),
    ],
)
def test_heads_of_format_5_give_their_answers_also_when_saved_again(name, answer):
    answers = np.load(FIXTURES / "v5-answers.npz")
    opened = cdl.load(FIXTURES / f"v5-{name}.safetensors")
    cdl.save(opened, "again.safetensors")
    for model in (opened, cdl.load("again.safetensors")):
        values = getattr(model, answer)(answers[f"{name}_rows"])
        np.testing.assert_allclose(values, answers[f"{name}_values"], rtol=1e-4, atol=1e-4)


def test_a_watcher_that_was_saved_within_an_alarm_does_not_raise_it_again():
    model = cdl.load(FIXTURES / "v5-recording.safetensors")
    rows = np.load(FIXTURES / "v5-answers.npz")["recording_rows"]
    watcher = model.watch(FIXTURES / "v5-watcher-state-1.safetensors")
    assert [(alarm.start, alarm.channel) for alarm in watcher.ongoing] == [(190, 0)]
    assert [(alarm.end, alarm.channel) for alarm in watcher.update(rows[210:])] == [(330, 1)]
