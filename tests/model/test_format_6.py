"""Saved files of format 6, and a watcher's state of format 2. Never regenerate them."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import cdl_lightning as cdl

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(scope="module")
def answers():
    return dict(np.load(FIXTURES / "v6-answers.npz"))


def test_a_detector_keeps_its_fault_codes_ids_and_power(answers):
    scores = cdl.load(FIXTURES / "v6-detector.safetensors").anomaly_score(answers["detector_rows"])
    np.testing.assert_allclose(scores, answers["detector_values"], rtol=1e-4)


def test_patterns_give_their_events(answers):
    events = cdl.load(FIXTURES / "v6-patterns.safetensors").events(answers["patterns_rows"])
    np.testing.assert_array_equal(events["start"], answers["patterns_starts"])
    np.testing.assert_allclose(events["amplitude"], answers["patterns_amplitudes"], rtol=1e-3)


def test_a_watcher_keeps_its_rows_and_what_it_has_accepted(answers):
    when = pd.date_range("2026-01-01", periods=1000, freq="h")
    frame = pd.DataFrame({"when": when, "x": answers["recording_rows"]})
    model = cdl.load(FIXTURES / "v6-recording.safetensors")
    watcher = model.watch(FIXTURES / "watcher-v2.safetensors")
    with pytest.warns(UserWarning, match="10 row.*not new"):
        assert [alarm.end for alarm in watcher.update(frame[750:])] == [when[900]]
