"""Patterns in images: planted atoms, forms of input, damage and saved models."""

import pickle
from argparse import Namespace

import numpy as np
import pytest
import torch
from scipy.signal import correlate

import cdl_lightning as cdl
from cdl_lightning.cli import events as events_command
from cdl_lightning.jobs.patterns.decomposition import Decomposition
from cdl_lightning.jobs.patterns.image_pieces import join

SHAPE = (6, 8)


def planted(n_images=4, extent=(64, 72), n_channels=1):
    """Images, the same without noise, and three atoms of which each image has 36 events."""
    rng = np.random.default_rng(0)
    atoms = rng.standard_normal((3, *SHAPE, n_channels))
    atoms /= np.sqrt(np.square(atoms).sum((1, 2, 3), keepdims=True))
    clean = np.zeros((n_images, *extent, n_channels))
    for image in clean:
        for row, column in rng.integers(np.subtract(extent, SHAPE) + 1, size=(36, 2)):
            image[row : row + 6, column : column + 8] += rng.uniform(1, 3) * rng.choice(atoms)
    return clean + rng.normal(0, 0.03, clean.shape), clean, atoms


def fit(x):
    return cdl.ConvDictionaryLearner(3, SHAPE, random_state=0).fit(x)


def worst_match(learned, atoms):
    aligned = atoms.shape[3] - 1
    return min(max(abs(correlate(a, b)[..., aligned]).max() for a in learned) for b in atoms)


def rms(x):
    return np.sqrt(np.mean(np.square(x)))


@pytest.fixture(scope="module")
def learner():
    return fit(planted()[0])


@pytest.mark.parametrize("n_channels", [1, 3])
def test_planted_atoms_come_back_in_any_units(n_channels):
    x, clean, atoms = planted(n_channels=n_channels)
    learner = fit(100 * x + 500)
    assert learner.components_.shape == (3, *SHAPE, n_channels)
    assert worst_match(learner.components_, atoms) > 0.99
    assert rms((learner.reconstruct(100 * x + 500) - 500) / 100 - clean) < 0.02


def test_events_give_their_places_even_where_an_edge_cuts_them(learner):
    expected = [(1, -1, 20, 2, 2.0), (1, 12, 3, 0, -3.0), (1, 25, 44, 1, 2.5)]
    padded = np.zeros((50, 70))
    for _, row, column, atom, amplitude in expected:
        window = padded[row + 10 : row + 16, column + 10 : column + 18]
        window += amplitude * learner.components_[atom, ..., 0]
    events = learner.events([np.zeros((9, 9)), padded[10:-10, 10:-10]])
    assert events.dtype.names == ("image", "row", "column", "atom", "amplitude")
    np.testing.assert_allclose(events.tolist(), expected, atol=0.1)


def test_every_form_of_input_gives_the_same_answer_in_its_own_form(learner):
    x = planted()[0]
    grey = x[..., 0]
    fitted = learner.reconstruct(x)
    for form in (grey, torch.tensor(x), list(grey), list(x)):
        answer = learner.reconstruct(form)
        assert isinstance(answer, list) == isinstance(form, list)
        assert np.shape(answer) == tuple(np.shape(form))
        np.testing.assert_array_equal(np.reshape(answer, x.shape), fitted)
    for one in (x[0], grey[0], grey[0].tolist()):
        np.testing.assert_array_equal(learner.reconstruct(one), fitted[0].reshape(np.shape(one)))
    np.testing.assert_array_equal(fit(grey).components_, learner.components_)


def test_one_colour_image_and_images_of_different_sizes_are_learned_from():
    x, _, atoms = planted(n_channels=3)
    assert worst_match(fit(np.hstack(list(x))).components_, atoms) > 0.99
    images = [x[0, :30], x[1, :, :40], np.hstack(list(x[2:]))]
    learner = fit(images)
    assert worst_match(learner.components_, atoms) > 0.99
    assert [a.shape for a in learner.reconstruct(images)] == [a.shape for a in images]


def test_missing_pixels_are_filled_in():
    x, clean, atoms = planted()
    is_missing = np.random.default_rng(1).random(x.shape) < 0.1
    learner = fit(np.ma.array(x, mask=is_missing))
    assert worst_match(learner.components_, atoms) > 0.99
    filled = learner.reconstruct(np.where(is_missing, np.nan, x))
    assert rms((filled - clean)[is_missing]) < 0.25 * rms(clean)
    assert not len(learner.events(np.full((20, 20), np.nan)))


def test_a_wild_pixel_is_missing():
    x, clean, atoms = planted()
    x[:, ::20, 30] = 1e6
    with pytest.warns(UserWarning, match="16 pixel"):
        learner = fit(x)
    assert worst_match(learner.components_, atoms) > 0.99
    with pytest.warns(UserWarning, match="image 0 has 4 pixel"):
        assert abs(learner.reconstruct(x[0]) - clean[0]).max() < 0.5


def test_an_outsized_spot_is_not_learned_unless_all_else_is_noise():
    x, _, atoms = planted()
    x[0, 30:35, 30:35] = 1e4
    with pytest.warns(UserWarning, match="spots dwarf all others"):
        assert worst_match(fit(x).components_, atoms) > 0.99
    x = np.random.default_rng(0).normal(0, 0.01, x.shape)
    x[0, 30:36, 30:38] += 10 * atoms[0]
    assert worst_match(fit(x).components_, atoms[:1]) > 0.99


def test_repeated_images_and_a_constant_channel_do_no_harm():
    x, _, atoms = planted()
    x = np.concatenate([x, np.full_like(x, 7)], 3).repeat(3, 0)
    learner = fit(x)
    assert worst_match(learner.components_[..., :1], atoms) > 0.99
    assert not learner.components_[..., 1].any()
    np.testing.assert_allclose(learner.reconstruct(x[0])[..., 1], 7)


def test_the_baseline_takes_a_slope_even_in_a_corner_and_a_cubic_in_a_whole_tile():
    rows, columns = np.indices((46, 61))
    parts = Decomposition(join([(rows - 2.0 * columns)[..., None]], SHAPE), SHAPE)
    assert abs(parts.residual).max() < 1e-8
    parts = Decomposition(join([(rows * columns**2 / 1e3)[..., None]], SHAPE), SHAPE)
    assert abs(parts.residual.reshape(parts.extent)[24:48, 32:64]).max() < 1e-8


def test_a_saved_model_gives_the_same_answers(learner, tmp_path):
    x = planted()[0]
    learner.save(tmp_path / "model.safetensors")
    model = cdl.load(tmp_path / "model.safetensors")
    np.testing.assert_array_equal(model.atoms, learner.components_)
    np.testing.assert_array_equal(model.events(x), learner.events(x))
    np.testing.assert_array_equal(model.reconstruct(x), learner.reconstruct(x))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(learner)).events(x), model.events(x))
    scores = model.evaluate(x)
    assert scores["events"] == len(model.events(x)) and scores["explained_share"] > 0.9
    options = Namespace(model="m", details=0, reasons=0, keep=0, key=0, samples=0)
    with pytest.raises(ValueError, match="patterns of images: in Python"):
        events_command.predict(model, options)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (np.ones(100), r"shape \(100,\), not \(height, width\)"),
        (np.ones((2, 3, 40, 40)), "at least an atom's 6 x 8 pixels"),
        (np.ones((2, 2, 20, 20, 1)), "several images are a list"),
        ([np.ones((20, 20)), np.ones((20, 20, 3))], "image 1 has 3 channel"),
        ([], "no images"),
        (np.ones((0, 20, 20)), "no images"),
        (np.full((20, 20), np.inf), "infinity"),
        (np.ones((20, 20), complex), "real numbers"),
        (["cat.png"], "image 0 is a path"),
        (np.ones((3, 20, 20)), "there are no patterns"),
        (np.full((3, 20, 20), np.nan), "there are no patterns"),
    ],
)
def test_bad_images(x, message):
    with pytest.raises(ValueError, match=message):
        fit(x)


def test_bad_settings_and_other_channels(learner):
    x = planted()[0]
    with pytest.raises(ValueError, match="leave out time"):
        cdl.ConvDictionaryLearner(2, SHAPE, time="t").fit(x)
    with pytest.raises(ValueError, match="at least 2"):
        cdl.ConvDictionaryLearner(2, (1, 8)).fit(x)
    with pytest.raises(ValueError, match=r"3 channel.*1 are expected"):
        learner.events(x.repeat(3, 3))


def test_thin_shapes_are_no_wild_pixels_and_other_units_get_a_note():
    clean = np.zeros((6, 40, 40))
    for row, column in [(4, 5), (22, 8), (10, 25), (28, 27)]:
        clean[:, row : row + 5, column : column + 5] += np.eye(5)
    x = clean + np.random.default_rng(0).normal(0, 0.02, clean.shape)
    learner = cdl.ConvDictionaryLearner(1, (7, 7), random_state=0).fit(x)
    assert abs(learner.reconstruct(x) - clean).max() < 0.1
    with pytest.warns(UserWarning, match="units of training"):
        learner.events(x / 255)
