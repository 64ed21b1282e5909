"""Headers of several rows, rows of units and of totals, and the notes on what is left out."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xlsxwriter

import cdl_lightning as cdl
from cdl_lightning.reading import Layout, read, stream

X = np.random.default_rng(0).integers(10, 99, (12, 4))
BODY = "".join(f"r{i},{a},{b},{c},{d}\n" for i, (a, b, c, d) in enumerate(X))
NAMES = ("inlet temp", "inlet flow", "outlet temp", "outlet flow")


def written(text):
    Path("t.csv").write_text(text)
    return "t.csv"


def streamed(path, schema):
    blocks = list(stream(path, Layout(schema=schema)))
    notes = " ".join(note for block in blocks for note in block.notes)
    return np.vstack([block.rows for block in blocks]).tolist(), notes


@pytest.mark.parametrize(
    "head",
    [
        "id,inlet,,outlet,\n,temp,flow,temp,flow\n",
        ",inlet,,outlet,\nid,temp,flow,temp,flow\n",
        "id,inlet,inlet,outlet,outlet\nid,temp,flow,temp,flow\n",
        ",inlet,inlet,outlet,outlet\n,temp,flow,temp,flow\nid,,,,\n",
        "Pump 7\n\nid,inlet,,outlet,\n,temp,flow,temp,flow\n,C,l/s,C,l/s\n",
    ],
)
@pytest.mark.parametrize("id_name", [None, "id"])
def test_two_header_rows_are_joined(head, id_name):
    block = read(written(head + BODY), Layout(id=id_name))
    assert block.schema.columns == NAMES
    assert block.schema.id_column == "id"
    assert "were joined" in block.notes[0]
    assert block.rows.tolist() == streamed("t.csv", block.schema)[0] == X.tolist()


def test_three_header_rows_and_years_are_joined():
    head = "id,a,,b,\n,in,out,in,in\n,t,t,t,f\n"
    assert read(written(head + BODY)).schema.columns == ("a in t", "a out t", "b in t", "in f")
    head = "id,sales,,cost,\n,2023,2024,2023,2024\n"
    assert read(written(head + BODY)).schema.columns[1:3] == ("sales 2024", "cost 2023")


def test_merged_cells_of_a_sheet_are_joined():
    with xlsxwriter.Workbook("t.xlsx") as book:
        sheet = book.add_worksheet()
        for cells, name in (("A1:B1", "inlet"), ("C1:D1", "outlet"), ("E1:E2", "label")):
            sheet.merge_range(cells, name)
        sheet.write_row("A2", ["temp", "flow"] * 2)
        for number, row in enumerate(X.tolist(), 2):
            sheet.write_row(number, 0, [*row, "ab"[number % 2]])
    assert read("t.xlsx", Layout(label="label")).schema.columns == NAMES


@pytest.mark.parametrize("head", ["id,a,b,c,d\n,C,C,C,C\n", ",inlet,,outlet,\nid,a,b,c,d\n"])
def test_names_that_differ_already_stay(head):
    assert read(written(head + BODY)).schema.columns == tuple("abcd")


def test_a_recording_has_the_note_on_its_units():
    rows = "".join(f"{t},{np.sin(t / 3):.3f}\n" for t in range(600))
    with pytest.warns(UserWarning, match="line 2 was passed over as units"):
        cdl.VectorDataModule(path=written("time,temp\ns,degC\n" + rows), time="time")


def foot(name, values):
    return ",".join([name, *map(str, values)]) + "\n"


@pytest.mark.parametrize(
    "last_lines",
    [
        foot("Total", X.sum(0)),
        foot(" GRAND TOTAL:", [X[:, 0].sum(), *X.mean(0)[1:]]),
        foot("Total", [50, "", "", 50]),
        foot("Summe", X.sum(0)) + foot("Average", X.mean(0).round(1)),
    ],
)
@pytest.mark.parametrize("first_name", ["id", "shop"])
def test_rows_of_totals_are_left_out_with_a_note(last_lines, first_name):
    block = read(written(f"{first_name},a,b,c,d\n{BODY}{last_lines}"))
    assert block.rows.tolist() == X.tolist()
    assert len(block.notes) == last_lines.count("\n")
    rows, notes = streamed("t.csv", block.schema)
    assert rows == X.tolist()
    assert "sums up the rows above" in notes


@pytest.mark.parametrize("suffix", ["xlsx", "parquet"])
def test_a_total_may_stand_in_a_column_of_dates(suffix):
    frame = pd.DataFrame({"day": [f"2024-01-{day:02}" for day in range(1, 13)], "a": X[:, 0]})
    frame.loc[12] = ["Total", frame.a.sum()]
    write = frame.to_excel if suffix == "xlsx" else frame.to_parquet
    write(f"t.{suffix}", index=False)
    assert len(read(f"t.{suffix}").rows) == 12


@pytest.mark.parametrize("name", ["Total", "Average"])
def test_an_ordinary_row_may_have_such_a_name(name):
    block = read(written(f"id,a,b,c,d\n{BODY}{foot(name, [120, 11, 90, 20])}"))
    assert block.ids[-1] == name
    assert not block.notes


def test_rows_without_values_get_a_note():
    block = read(written(f"id,a,b,c,d\n{BODY}r,,,,\n,-,-,-,-\n"))
    assert block.notes == ("t.csv: 2 row(s) with no values were left out; the first is line 14.",)
    assert "1 row(s) with neither id nor values" in streamed("t.csv", block.schema)[1]


@pytest.mark.parametrize(
    ("path", "option"),
    [
        ("t.csv", {"key": "sheet"}),
        ("t.csv", {"samples": "columns"}),
        ("t.parquet", {"header": False}),
        ("t.parquet", {"encoding": "latin-1"}),
    ],
)
def test_an_option_that_a_format_cannot_use_is_refused(path, option):
    pd.read_csv(written("id,a,b,c,d\n" + BODY)).to_parquet("t.parquet")
    with pytest.raises(ValueError, match=f"--data.{next(iter(option))} has no effect"):
        read(path, Layout(**option))
