import numpy as np
import pandas as pd
import pytest

from cdl_lightning import reading
from cdl_lightning.data.schema import UNSEEN

N = 60
RNG = np.random.default_rng(0)
NOISE = RNG.normal(size=N).round(3)
DAYS = pd.Timestamp("2023-12-20 09:30") + pd.to_timedelta(RNG.permutation(N) * 31, "h")


def cycle(*values):
    return [values[i % len(values)] for i in range(N)]


@pytest.fixture(params=["csv", "frame"])
def read(request):
    def read(columns, **layout):
        frame = pd.DataFrame(columns)
        if request.param == "frame":
            return reading.from_memory(frame, reading.Layout(**layout))
        frame.to_csv("t.csv", index=False)
        return reading.read("t.csv", reading.Layout(**layout))

    return read


@pytest.mark.parametrize(
    ("cells", "kind", "reason"),
    [
        (range(1, N + 1), "left out", "counter"),
        (RNG.permutation(N), "left out", "counter"),
        (1.7e9 + np.cumsum(RNG.integers(1, 99, N)), "left out", "timestamp"),
        (DAYS.sort_values(), "date", "timestamp"),
        ([f"C{i * 7919 % 1000}" for i in range(N)], "left out", "id"),
        ([f"called about bill {i}" for i in range(N)], "left out", "free text"),
        ([None] * N, "left out", "empty"),
        (np.sort(NOISE), "number", ""),
        (np.cumsum(RNG.integers(1, 9, N)), "number", ""),
        (cycle(True, False), "number", ""),
        (cycle("1", "2", "?"), "number", ""),
        (cycle("40-49", "10-12", "0-2"), "category", ""),
        ([*cycle("1", "2")[1:], "3+"], "category", ""),
        (cycle("2", "3", "4", "5more"), "category", ""),
        (cycle("2", "3", "9", "10", "J", "Q"), "category", ""),
        (cycle(*(f"A{i}" for i in range(N // 2))), "category", ""),
        (DAYS, "date", ""),
    ],
)
def test_kinds(read, cells, kind, reason):
    data = read({"c": cells, "x": NOISE})
    assert data.schema.table[0].kind == kind
    assert reason in data.schema.table[0].reason
    assert data.rows.shape == (N, data.schema.n_features)
    assert (data.rows[:, -1] == NOISE).all()


def test_options_override_the_guess(read):
    columns = {"n": range(N), "zip": cycle(10, 20, 20), "a": NOISE, "b": NOISE, "id": NOISE}
    data = read(columns, kinds={"N": "number", "zip": "category"}, ignore=["a, b"])
    assert data.schema.columns == ("n", "zip")
    assert data.rows[:2].tolist() == [[0, 1], [1, 0]]
    with pytest.raises(ValueError, match=r"'n' is a row counter.*--data\.kinds"):
        read({"n": range(N)})
    with pytest.raises(ValueError, match="must be one of"):
        read(columns, kinds={"n": "text"})


def test_levels_match_however_they_are_typed(read):
    schema = read({"x": NOISE, "c": cycle("Red", " red", "Red ", "blue", "N/A")}).schema
    assert schema.table[1].levels == ("Red", "blue")
    new = read({"C ": ["BLUE", "green", None, "RED"], "extra": "a", "X": 1}, schema=schema)
    np.testing.assert_array_equal(new.rows, [[1, 1], [1, UNSEEN], [1, np.nan], [1, 0]])
    assert new.unseen == {(1, 1): "green"}
    with pytest.raises(ValueError, match="no column 'x', 'c'"):
        read({"y": [1], "z": [2]}, schema=schema)


def test_bad_cells_are_all_named_and_make_no_category(read):
    columns = {
        "a": ["about 13", *NOISE[1:]],
        "b": [*cycle(1, 2, 3)[1:], "#DIV/0!"],
        "c": [*cycle(1, 2, 3)[1:], "about 3"],
        "d": [*DAYS[1:].strftime("%Y-%m-%d"), "2023-02-30"],
    }
    cells = "'a': 'about 13'.*'b': '#DIV/0!'.*'c': 'about 3'.*'d': '2023-02-30'"
    with pytest.raises(ValueError, match=f"(?s)4 columns.*{cells}"):
        read(columns)


@pytest.mark.parametrize(
    "form",
    [
        "%Y-%m-%dT%H:%M:%S.%f+02:00",
        "%Y/%m/%d %H:%M",
        "%d.%m.%Y %H:%M",
        "%m/%d/%y %I:%M %p",
        "%d-%b-%y %H:%M",
        "%A, %B %d, %Y %H:%M",
    ],
)
def test_dates_give_their_calendar_parts(read, form):
    expected = np.c_[DAYS.year, DAYS.month, DAYS.day, DAYS.day_of_week, DAYS.hour]
    np.testing.assert_array_equal(read({"d": DAYS.strftime(form), "x": 1}).rows[:, :-1], expected)


def test_the_order_of_day_and_month_is_asked_for_and_kept(read):
    columns = {"d": cycle("01/02/2024", "03/04/2024"), "x": NOISE}
    with pytest.raises(ValueError, match=r"'01/02/2024'.*date:dmy"):
        read(columns)
    for order, row in {"dmy": [6, 5, 2, 0], "mdy": [5, 6, 0, 0]}.items():
        schema = read(columns, kinds={"d": f"date:{order}"}).schema
        assert schema.table[0].parts == ("month", "day", "weekday")
        assert read({"d": ["05/06/2024"], "x": 0}, schema=schema).rows.tolist() == [row]


def test_money_and_percentages(read):
    data = read({"a": ["$1,200.50", "($3.00)", "-$2"], "b": ["12.5%", "50 %", ""]})
    np.testing.assert_array_equal(data.rows, [[1200.5, 0.125], [-3, 0.5], [-2, np.nan]])


@pytest.mark.parametrize(
    "levels", [("AA", "Aa", "aa"), ("AABB", "AaBb", "aabb"), ("MW", "mW", "W")]
)
@pytest.mark.parametrize("kind", [list, pd.Categorical])
def test_common_levels_that_differ_only_in_case_stay_apart(read, levels, kind):
    data = read({"c": kind(cycle(*levels)), "x": NOISE})
    assert data.schema.table[0].levels == levels
    assert data.rows[:3, 0].tolist() == [0, 1, 2]
    assert read({"c": [levels[1].swapcase()], "x": 1}, schema=data.schema).rows[0, 0] == UNSEEN


def test_the_case_of_words_counts_on_request(read):
    columns = {"c": cycle("Co", "CO"), "x": NOISE}
    assert len(read(columns).schema.table[0].levels) == 1
    assert len(read(columns, kinds={"c": "category:cased"}).schema.table[0].levels) == 2


def test_a_category_keeps_all_of_a_thousand_levels(read):
    cells = [f"shop{i}" for i in [*range(1000), *range(1000), *RNG.integers(1000, size=1000)]]
    cells[-1] = "user1234"  # What stands once may name a person.
    data = read({"c": cells, "x": 1})
    assert len(data.schema.table[0].levels) == 1000
    assert list(data.unseen.values()) == ["user1234"]


def test_many_unseen_levels_are_noted(read):
    data = read({"sex": cycle("Male", "Female"), "x": NOISE})
    (note,) = read({"sex": cycle("M", "F", "Male"), "x": NOISE}, schema=data.schema).notes
    assert "'sex' has unseen levels in 67% of the rows" in note
    assert not data.notes
    assert not read({"sex": ["M", *["Male"] * 59], "x": NOISE}, schema=data.schema).notes


def test_a_stream_notes_the_share_of_the_whole_file_once(monkeypatch):
    monkeypatch.setattr("cdl_lightning.reading.delimited._BLOCK_CELLS", 8)
    schema = reading.from_memory(pd.DataFrame({"sex": cycle("Male", "Female"), "x": NOISE})).schema
    pd.DataFrame({"sex": ["M"] * 15 + ["Male"] * 45, "x": NOISE}).to_csv("t.csv", index=False)
    blocks = list(reading.stream("t.csv", reading.Layout(schema=schema)))
    (note,) = (note for block in blocks for note in block.notes)
    assert len(blocks) > 2
    assert "25%" in note


@pytest.mark.parametrize("id", [None, "who"])
def test_groups_stay_as_typed_and_are_no_feature(read, id):
    who = cycle("007", "7", "")
    data = read({"who": who, "x": NOISE, "z": 1}, group="Who", id=id)
    assert (data.groups, data.ids, data.schema.columns) == (who, id and who, ("x", "z"))
    assert read({"x": NOISE, "z": 1}, schema=data.schema).groups is None
    with pytest.raises(ValueError, match="no column 'whom'"):
        read({"who": who, "x": NOISE}, group="whom")


def test_ids_and_groups_may_be_a_frame_s_index_but_not_an_array_s():
    frame = pd.DataFrame({"a": range(N), "b": cycle(4, 5), "x": NOISE}).set_index(["a", "b"])
    data = reading.from_memory(frame, reading.Layout(id="a", group="b"))
    assert (data.ids[:2], data.groups[:2], data.rows.shape) == (["0", "1"], ["4", "5"], (N, 1))
    with pytest.raises(ValueError, match="no named columns"):
        reading.from_memory(np.ones((3, 2)), reading.Layout(group="b"))
