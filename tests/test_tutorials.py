"""Each tutorial runs as written, saves the pictures that it shows, and gives what its text says.

pytest tests/test_tutorials.py --redraw             # replaces docs/tutorials/images/*.png
pytest tests/test_tutorials.py --tutorial-seed 1    # checks the claims with another seed
"""

import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import matplotlib.pyplot as plt
import numpy as np
import pytest
from pytest import approx

import cdl_lightning as cdl

TUTORIALS = Path(__file__).parents[1] / "docs" / "tutorials"
IMAGES = TUTORIALS / "images"
MOST_PICTURE_BYTES = 150_000


def pictures_in(page):
    """The names of the pictures that a page shows with a description."""
    return set(re.findall(r"!\[[^\]]+\]\(images/(.+?)\)", page.read_text("utf-8")))


@pytest.fixture
def follow(examples, pytestconfig):
    """Runs a tutorial's blocks in order, checks its pictures, and returns its variables."""

    def run(name):
        page = TUTORIALS / name
        seed = pytestconfig.getoption("--tutorial-seed")
        variables = {}
        for example in examples(page):
            exec(example.replace("SEED = 0", f"SEED = {seed}"), variables)
        assert variables["SEED"] == seed

        saved = list(Path().glob("*.png"))
        assert {picture.name for picture in saved} == pictures_in(page)
        if pytestconfig.getoption("--redraw"):
            for picture in saved:
                shutil.copy(picture, IMAGES)
        return SimpleNamespace(**variables)

    plt.switch_backend("agg")
    yield run
    plt.close("all")


def test_pipeline(follow):
    page = follow("pipeline.md")

    digits = np.repeat(np.arange(10), 12)
    is_same_digit = (digits[:, None] == digits) & ~np.eye(len(digits), dtype=bool)
    cosines = {}
    for name, model in page.models.items():
        z = page.codes(model, page.by_digit)
        cosines[name] = (z @ z.T)[is_same_digit].mean()
    assert cosines["SimCDL"] > 2 * cosines["K-SVD"]

    assert page.probes["SimCDL"] == approx(0.90, abs=0.03)
    assert page.probes["pixels"] == approx(0.85, abs=0.03)
    assert page.probes["SimCDL"] > page.probes["pixels"]
    assert page.probes["K-SVD"] < 0.75
    assert page.errors == approx({"K-SVD": 0.18, "SimCDL": 0.3}, abs=0.03)

    alone = page.accuracies["K-SVD alone"]
    assert alone == approx(0.94, abs=0.025)
    assert page.accuracies["contrast first"] == approx(alone, abs=0.02)
    assert page.accuracies["contrast last"] == approx(0.97, abs=0.02)
    assert page.accuracies["contrast last"] == max(page.accuracies.values())


def test_denoising(follow):
    page = follow("denoising.md")

    assert (page.best_cosines > 0.99).sum() >= 48
    assert page.atoms_per_patch == approx({"DCT": 5, "learned": 3}, abs=0.5)
    sky = page.z.reshape(153, 153, -1)[:8, :8]
    assert sky.any(axis=2).mean() < 0.5

    assert page.psnr["noisy"] == approx(20, abs=0.4)
    assert page.psnr["DCT"] == approx(24.5, abs=0.3)
    assert 0.1 < page.psnr["learned"] - page.psnr["DCT"] < 0.7
    assert 0.1 < page.psnr["cdl.denoise"] - page.psnr["learned"] < 0.7


def test_pairs(follow):
    page = follow("pairs.md")

    found = page.found_first
    assert found["dense rows"] < 0.5 and found["index without pairs"] < 0.5
    assert found["index with pairs"] > 0.9 and found["sparse features, with pairs"] > 0.9
    assert found["dense rows, mapped"] > max(found.values()) - 0.02

    assert len(page.new_queries) == 597 and page.held_out["rows"] == 120
    assert page.held_out["value"] > page.held_out["baseline_value"]
    assert page.paired.dictionary_bytes > len(page.paired) * (256 - 16)
    _, rows = cdl.load("index.safetensors").search(page.new_queries, k=10)
    assert np.array_equal(rows, page.matches["index with pairs"])


def test_activations(follow):
    page = follow("activations.md")

    assert page.explained == approx(0.8, abs=0.07)
    assert page.own_loss < page.coded_loss < page.mean_loss
    assert page.recovered > 0.9

    strongest = page.held_out.flatten()[page.z.topk(5, dim=0).indices]  # (5, atoms)
    commonest = strongest.mode(dim=0).values
    is_one_word = ((strongest == commonest).sum(0) >= 4) & (commonest != 0)
    assert is_one_word.float().mean().item() == approx(0.5, abs=0.2)
    chosen = [page.numbers[word] for word in page.chosen]
    assert np.mean(strongest[:, page.atoms].numpy() == chosen) > 0.6

    assert 1 < page.export.error_ratio < 1.2
    assert {file.name for file in Path("sae").iterdir()} == {"cfg.json", "sae_weights.safetensors"}


def test_every_tutorial_has_a_test(examples):
    pages = [page for page in TUTORIALS.glob("*.md") if examples(page)]
    assert all(f"test_{page.stem}" in globals() for page in pages)


def test_the_stored_pictures_are_those_shown_and_are_small():
    shown = set().union(*(pictures_in(page) for page in TUTORIALS.glob("*.md")))
    stored = list(IMAGES.glob("*.png"))
    assert {picture.name for picture in stored} == shown
    assert all(picture.stat().st_size < MOST_PICTURE_BYTES for picture in stored)
