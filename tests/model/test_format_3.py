"""Saved files of format 3 keep their answers. Never regenerate them after their release."""

from pathlib import Path

import numpy as np
import pytest

import cdl_lightning as cdl

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.parametrize(
    "name", ["sequences", "table-clusters", "code-clusters", "relations", "recording"]
)
@pytest.mark.filterwarnings("ignore:.*judged")
def test_files_of_format_3_still_give_their_answers(name):
    model = cdl.load(FIXTURES / f"v3-{name}.safetensors")
    answers = np.load(FIXTURES / "v3-answers.npz")
    rows = answers[f"{name}_rows"]
    values = model.anomaly_score(rows) if model.classes is None else model.predict_proba(rows)
    np.testing.assert_allclose(values, answers[f"{name}_values"], rtol=1e-4, atol=1e-4)
    np.testing.assert_array_equal(model.predict(rows), answers[f"{name}_labels"])


def test_a_saved_detector_still_names_a_broken_relation():
    rows = np.load(FIXTURES / "v3-answers.npz")["relations_rows"]
    (fault,) = cdl.load(FIXTURES / "v3-relations.safetensors").explain(rows)[1]
    assert fault.column in ("column 0", "column 1")  # They were nearly equal in training.
    assert fault.expected == pytest.approx(-fault.value, abs=0.3)


def test_a_saved_watcher_goes_on_from_within_an_alarm():
    model = cdl.load(FIXTURES / "v3-recording.safetensors")
    answers = np.load(FIXTURES / "v3-answers.npz")
    watcher = model.watch(FIXTURES / "watcher-v1.safetensors")
    np.testing.assert_allclose(watcher.ongoing, answers["watcher_ongoing"], rtol=1e-4)
    alarms = watcher.update(answers["watcher_rows"])
    # The same events raise alarms, though their scores are not those of the watcher that saved it.
    _, ends, _, channels = answers["watcher_alarms"].T
    np.testing.assert_allclose([alarm.end for alarm in alarms], ends, atol=4)
    assert [alarm.channel for alarm in alarms] == channels.tolist()
