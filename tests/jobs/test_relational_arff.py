"""ARFF files whose relational attribute holds sequences, with either order of the axes."""

import gzip
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from cdl_lightning.jobs.sequences.reading import from_file, read_dataset
from cdl_lightning.reading import Layout

N = 24
LABELS = ["slow", "fast"] * (N // 2)
RAGGED = range(30, 30 + N)
EQUAL = [40] * N


def waves(lengths, seed=0):
    """Each is (time, 2), and only the first channel shows the class."""
    rng = np.random.default_rng(seed)
    sequences = []
    for number, length in enumerate(lengths):
        wave = np.sin(np.arange(length) * (0.3 + 0.5 * (number % 2)) + rng.uniform(0, 6))
        sequences.append(np.column_stack([wave, 0.1 * rng.standard_normal(length)]).round(3))
    return sequences


def write(cells, names=None, path="t.arff"):
    """Each cell is (inner rows, inner attributes), or None. Short rows are padded."""
    width = max(cell.shape[1] for cell in cells if cell is not None)
    inner = "".join(
        f"  @attribute {name} real\n" for name in names or map("a{}".format, range(width))
    )
    lines = []
    for number, cell in enumerate(cells):
        text = "?"
        if cell is not None:
            rows = [",".join([*map(str, row), *"?" * (width - len(row))]) for row in cell]
            text = '"' + "\\n".join(rows) + '"'
        lines.append(f"b{number},{number % 3},{text},{LABELS[number]}\n")
    Path(path).write_text(
        "@relation r\n@attribute name string\n@attribute site numeric\n@attribute bag relational\n"
        f"{inner}@end bag\n@attribute class {{slow,fast}}\n@data\n{''.join(lines)}"
    )


def read(path="t.arff", **options):
    return read_dataset(path, None, Layout(**options), seed=0)


def assert_holds(source, sequences):
    for number, sequence in enumerate(sequences):
        row = source[np.array([number])].reshape(-1, sequence.shape[1])
        np.testing.assert_allclose(row[: len(sequence)], sequence, atol=1e-6)
        assert np.isnan(row[len(sequence) :]).all()


@pytest.mark.parametrize("lengths", [RAGGED, EQUAL])
@pytest.mark.parametrize("row_is", ["channel", "time step"])
def test_the_axes_are_found_and_nothing_is_dropped_without_a_note(lengths, row_is):
    sequences = waves(lengths)
    write([x.T if row_is == "channel" else x for x in sequences])
    dataset = read()
    assert_holds(dataset.rows.source, sequences)
    assert dataset.classes[dataset.rows.targets].tolist() == LABELS
    assert dataset.ids[:2] == ["b0", "b1"]
    notes = " ".join(dataset.notes)
    assert f"taken as a {row_is}" in notes
    assert "left out: 'site'." in notes


@pytest.mark.parametrize("rows_are_channels", [True, False])
def test_fit_predict_and_test(command, rows_are_channels):
    for seed, path in enumerate(["t.arff", "new.arff"]):
        write([x.T if rows_are_channels else x for x in waves(RAGGED, seed)], path=path)
    command("fit", "--data.path=t.arff", "--model.n_atoms=8", "--out=run")
    assert command("test", "run", "new.arff").split()[:4] == ["rows", "24", "accuracy", "1.0000"]
    command("predict", "run", "new.arff", "--keep=site", "--out=answers.csv")
    answers = pd.read_csv("answers.csv")
    assert answers.iloc[1, :3].tolist() == ["b1", 1, "fast"]


def test_unclear_axes_are_refused_until_they_are_stated():
    cells = np.random.default_rng(0).standard_normal((N, 6, 8)).round(3)
    write(cells)
    with pytest.raises(ValueError, match=r"6 rows of 8 values.*channels_first"):
        read()
    for channels_first, sequences in ((False, cells), (True, cells.transpose(0, 2, 1))):
        dataset = read(channels_first=channels_first)
        assert_holds(dataset.rows.source, sequences)
        new = from_file(Path("t.arff"), Layout(schema=dataset.schema), hearing=None)
        assert_holds(new.rows, sequences)


def test_many_channels_are_not_taken_for_time_if_the_other_axis_is_smoother():
    write(np.random.default_rng(0).standard_normal((N, 50, 10)).cumsum(2).round(3))
    with pytest.raises(ValueError, match="unclear which axis is time"):
        read()


def test_new_files_are_matched_to_the_model_by_name_or_by_the_number_of_channels():
    sequences = waves(EQUAL)
    write(sequences, ["x", "y"])
    layout = Layout(schema=read().schema)
    write([x[:, ::-1] for x in sequences], ["y", "x"])
    assert_holds(from_file(Path("t.arff"), layout, hearing=None).rows, sequences)
    write([x.T for x in sequences])
    assert_holds(from_file(Path("t.arff"), layout, hearing=None).rows, sequences)


@pytest.mark.parametrize("rows_are_channels", [True, False])
def test_options_a_missing_cell_and_compression(rows_are_channels):
    write([None, *[x.T if rows_are_channels else x for x in waves(RAGGED)[1:]]])
    Path("t.arff.gz").write_bytes(gzip.compress(Path("t.arff").read_bytes()))
    block = from_file(Path("t.arff.gz"), Layout(group="site", ignore=["class"]), hearing=None)
    assert np.isnan(block.rows[np.array([0])]).all()
    assert block.groups[:4] == ["0", "1", "2", "0"]
    assert block.labels is None
    assert len(read(label="site").classes) == 3


def test_a_bad_inner_row_is_named_by_its_line():
    write(waves(RAGGED))
    Path("t.arff").write_text(Path("t.arff").read_text() + 'b,1,"1,2\\n3",slow\n')
    with pytest.raises(ValueError, match=r"line 34.*1 values for 2 attributes"):
        read()
