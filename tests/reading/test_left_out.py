"""What a reader leaves out of the features is still used or named."""

from pathlib import Path

import numpy as np
import pandas as pd

from cdl_lightning.reading import Layout, read


def test_an_ignored_column_of_times_still_orders_the_rows():
    when = pd.date_range("2026-01-01", periods=50, freq="h")[::-1]
    pd.DataFrame({"when": when, "x": np.sin(np.arange(50))}).to_csv("t.csv", index=False)
    (times,) = read("t.csv", Layout(ignore=["when"])).times
    assert (np.diff(times.values) == -3600).all()


def test_a_note_names_the_other_files_beside_shards():
    Path("shards").mkdir()
    np.save("shards/0.npy", np.eye(3))
    Path("shards/1.csv").write_text("1,2,3\n")
    Path("shards/_SUCCESS").touch()
    assert read("shards").notes == ("1 other file(s) of shards are left out: '1.csv'.",)
