"""A table as an analyst has it, from a workbook and from a frame."""

import html
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import cdl_lightning as cdl


@pytest.fixture(scope="module")
def customers():
    rng = np.random.default_rng(0)
    n = 1200
    frame = pd.DataFrame(
        {
            "customer": [f"C{number}" for number in rng.permutation(9000)[:n]],
            "joined": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(900, size=n), "D"),
            "plan": rng.choice(["Basic", "Plus", "<b>Gold</b>"], n, p=[0.6, 0.3, 0.1]),
            "town": [f"town {number}" for number in rng.integers(150, size=n)],
            "amount": rng.lognormal(7.5, 0.4, n).round(),
            "calls": rng.poisson(3, n),
        }
    )
    frame["left"] = np.where((frame["plan"] == "Basic") & (frame["calls"] > 3), "yes", "no")
    frame.loc[77, "amount"] = -5000
    return frame


def first_table(folder):
    page = Path(folder, "report.html").read_text("utf-8")
    assert "<b>Gold" not in page
    lines = re.search(r'class="list"><table>(.*?)</table>', page, re.DOTALL)[1].splitlines()
    return [[html.unescape(cell) for cell in re.split("<t[hd]>", line)[1:]] for line in lines]


def test_anomalies_come_with_their_reasons(command, customers):
    customers.to_excel("t.xlsx", index=False)
    printed = command("fit", "--data.path=t.xlsx", "--task=detect", "--out=run")
    assert re.search(r"Categories +plan \(3 levels\)", printed) and "Dates" in printed
    groups = first_table("run")[1:]
    assert sum(int(line[1]) for line in groups) == pytest.approx(60, abs=8)
    assert "amount is -5000, expected about" in {g[0]: g[3] for g in groups}["amount is low"]
    new = customers.copy()
    new.loc[5, "plan"] = "=Platinum"
    new.loc[6, "plan"] = " basic "
    new.to_csv("new.csv", index=False)
    command("predict", "run", "new.csv", "--out=top.csv", "--top=40")
    top = pd.read_csv("top.csv")
    assert len(top) == 40 and top["score"].is_monotonic_decreasing
    assert top["customer"][0] == customers["customer"][5]
    assert top["reason"][0] == "plan is =Platinum, expected Basic"
    assert top["reason"][:4].str.contains(r"amount is -5000, expected about (?:1|2)\d00").any()
    assert top["reason"].str.contains("Gold</b>, ").mean() < 0.4


def test_a_classifier_s_report_shows_atoms_in_the_table_s_words(command, customers):
    customers.to_csv("t.csv", index=False)
    command("fit", "--data.path=t.csv", "--data.label=left", "--out=run")
    header, *atoms = first_table("run")
    column = {name.split()[0]: place for place, name in enumerate(header)}
    leavers = [atom for atom in atoms if atom[0] == "yes"]
    assert leavers and all(atom[column["plan"]] == "Basic" for atom in leavers)
    assert all(3 < float(atom[column["calls"]]) < 10 for atom in leavers)


def test_the_estimators_take_the_frame_as_it_is(customers):
    x = customers.drop(columns="left")
    y = customers["left"]
    classifier = cdl.DictionaryClassifier(0).fit(x[:800], y[:800])
    assert classifier.score(x[800:], y[800:]) > 0.97
    unseen, missing = (classifier.predict_proba(x[:9].assign(plan=p)) for p in ("New", None))
    np.testing.assert_allclose(unseen, missing)
    detector = cdl.DictionaryDetector(random_state=0).fit(x)
    assert detector.feature_shares(x[77:78]).argmax() == list(x).index("amount")
    assert detector.explain(x[77:78])[0][0][:2] == ("amount", -5000)
    assert cdl.DictionaryLearner(8, steps=2).fit_transform(x).shape == (1200, 8)


@pytest.mark.parametrize("novelty", [False, True])
def test_later_dates_are_normal_and_no_reason_expects_what_it_finds(customers, novelty):
    detector = cdl.DictionaryDetector(novelty=novelty, random_state=0).fit(customers[:800])
    new = customers[800:]
    later, typo = (new.assign(joined=new["joined"] + pd.DateOffset(years=n)) for n in (4, -100))
    assert (
        (detector.predict(later) == -1).mean() < 0.1 < 0.9 < (detector.predict(typo) == -1).mean()
    )
    reasons = map(str, detector.explain(new))
    assert not any(re.search(r" is (.+), expected \1(;|$)", reason) for reason in reasons)
