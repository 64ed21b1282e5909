"""Pairs through the DataModule, users' loaders, the estimator and the commands."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningModule
from sklearn.preprocessing import normalize
from torch.utils.data import DataLoader, TensorDataset

import cdl_lightning as cdl
from cdl_lightning.dictionary.orthogonal import orthogonal_start
from cdl_lightning.model.pair_scores import Retrieval
from cdl_lightning.training.user_batches import unpack


def recall(queries, partners):
    best = np.argsort(-normalize(queries) @ normalize(partners).T)[:, :10]
    return (best == np.arange(len(best))[:, None]).any(1).mean()


def recall_of(model, queries, partners):
    return recall(*(model.encode(rows).to_dense().numpy() for rows in (queries, partners)))


class Recording(cdl.SimCDL):
    """Keeps the views of training in the input's units."""

    def __init__(self, n_features=32, **settings):
        super().__init__(cdl.DictionaryLayer(n_features, 32, cdl.OMP(8)), **settings)
        self.views = []

    def forward(self, x, mask=None):
        if self.training:
            self.views.append(x.unflatten(0, (2, -1)))
        return super().forward(x, mask)

    def row_numbers(self, raw):
        """(2, samples): the row of ``raw`` that each view shows."""
        rows, _ = self.model.preprocessor(torch.as_tensor(raw))
        distances, numbers = torch.cdist(torch.cat(self.views, 1).double(), rows.double()).min(-1)
        assert distances.max() < 1e-2
        return numbers.numpy()


FORMS = {
    "(a, b)": lambda a, b, y: (a, b),
    "(a, b, y)": lambda a, b, y: (a, b, y),
    "((a, b), y)": lambda a, b, y: ((a, b), y),
    "([a, b], y, names)": lambda a, b, y: ([a, b], y, "name"),
    "((a, b),)": lambda a, b, y: ((a, b),),
}


@pytest.mark.parametrize("form", [*FORMS, "DataModule", "stream"])
def test_the_partners_are_the_positives(pairs, trainer, form):
    x, partners = pairs(640)
    if form == "DataModule":
        data = cdl.VectorDataModule(x, paired=partners, batch_size=64)
    elif form == "stream":
        data = zip(np.split(x, 10), np.split(partners, 10), strict=True)
    else:
        samples = [FORMS[form](x[i], partners[i], i % 2) for i in range(640)]
        data = DataLoader(samples, 64, shuffle=True)
    module = Recording()
    trainer(max_epochs=1).fit(module, data)

    first, second = module.row_numbers(np.vstack([x, partners]))
    assert (second == first + 640).all() and len(set(first)) >= 576
    new = pairs(200, seed=1)
    assert recall_of(module.model, *new) > 0.9 > 0.3 > recall(*new)
    if form == "DataModule":
        held_out = module.fit_state.split.held_out.index
        assert len(held_out) == 128 and not np.isin([first, second], held_out).any()
    else:
        assert module.model.summary["held_out"] is None


def test_a_validation_loader_gives_the_score_without_the_pairs_of_training(pairs, trainer):
    x, partners = map(torch.tensor, pairs(500))
    partners[399] = partners[0]
    module = Recording()
    fit = trainer(cdl.DictionaryMonitor())
    training = DataLoader(TensorDataset(x[:399], partners[:399]), 50)
    fit.fit(module, training, DataLoader(TensorDataset(x[350:], partners[350:]), 32))
    held_out = module.model.summary["held_out"]
    assert held_out["rows"] == 100
    assert held_out["value"] == recall_of(module.model, x[400:], partners[400:])
    assert held_out["baseline_value"] == recall(x[400:], partners[400:])
    logged = fit.callback_metrics["val_recall_at_10"]
    assert logged == pytest.approx(recall_of(module.model, x[350:], partners[350:]))
    assert fit.callback_metrics["val_alignment"] > 0.01  # A row and itself would give 0.


def test_views_for_training_and_plain_rows_for_validation_make_a_classifier(digits, trainer):
    x, y, new, truth = map(torch.tensor, digits)
    views = [((row + torch.randn(64), row + torch.randn(64)), y[i]) for i, row in enumerate(x)]
    module = cdl.SimCDL(cdl.DictionaryLayer(64, 160, cdl.OMP(5)))
    fit = trainer(cdl.AtomAssignment(), max_epochs=1)
    fit.fit(module, DataLoader(views, 128), DataLoader(TensorDataset(new[:200], truth[:200]), 100))
    assert module.model.summary["held_out"]["rows"] == 200
    assert module.model.evaluate(new, truth)["accuracy"] > 0.8


def test_targets_are_no_partners_and_unequal_parts_are_refused(trainer):
    x = torch.randn(40, 32)
    for targets in (
        x[:, :1],
        x[:, :7],
        x[:, :20].softmax(1),
        torch.eye(40, 32),
        torch.eye(40, 20),
        x > 0,
        x.long(),
        x.clone(),
    ):
        assert unpack((x, targets)).partners is None
    counts = x.abs().round()
    assert unpack((counts, counts.clamp_max(1))).partners is not None
    for partners, message in ((x[:, :30], "32 features but .* 30"), (x[:39], "40 rows but .* 39")):
        with pytest.raises(ValueError, match=message):
            trainer().fit(Recording(), DataLoader([(x, partners)], None))
    with pytest.raises(ValueError, match="leave out the negatives"):
        unpack((x, -x, 2 * x))
    with pytest.raises(ValueError, match="only some"):
        trainer().fit(Recording(), DataLoader([(x, -x), (x,)], None))
    with pytest.raises(ValueError, match="takes no pairs"):
        trainer().fit(cdl.OnlineKSVD(Recording().layer), cdl.VectorDataModule(x, paired=-x))
    with pytest.raises(ValueError, match="the pairs are the positives"):
        trainer().fit(Recording(positives="neighbours"), cdl.VectorDataModule(x, paired=-x))


def test_a_module_of_ones_own_keeps_its_targets_and_can_get_pairs(pairs, trainer):
    class Regression(LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = cdl.DictionaryLayer(32, 16)

        def training_step(self, batch, batch_idx):
            return (self.layer(batch[0])[:, :3] - batch[1]).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    x, partners = map(torch.tensor, pairs(100))
    module = Regression()
    trainer(cdl.KSVDRefinement(1)).fit(module, DataLoader(TensorDataset(x, partners[:, :3]), 50))
    assert len(module.fit_state.dataset.rows) == 100

    (views, _), *_ = cdl.VectorDataModule(x, paired=partners).predict_dataloader()
    torch.testing.assert_close(views, (x, partners))


@pytest.mark.parametrize("uses_loader", [False, True])
def test_a_class_positive_is_another_row_wherever_there_is_one(trainer, uses_loader):
    x = torch.randn(301, 32)
    y = torch.arange(301) // 2
    data = cdl.VectorDataModule(x, y, 20, val_fraction=0, augment=[])
    module = Recording(positives="class")
    if uses_loader:
        data = DataLoader(TensorDataset(x, y), 20, shuffle=True)
        module = Recording(positives="class", augment=[])
    trainer().fit(module, data)
    first, second = module.row_numbers(x)
    assert (second == np.minimum(first ^ 1, 300)).all()


def test_classes_of_one_row_get_a_warning(trainer):
    data = cdl.VectorDataModule(torch.randn(40, 32), np.arange(40).clip(9), val_fraction=0)
    module = Recording(positives="class")
    with pytest.warns(UserWarning, match="30 of the 40 training rows .* own positive"):
        trainer(max_epochs=1).fit(module, data)
    assert "own positive" in module.model.summary["notes"][-1]


@pytest.mark.parametrize("steps", [0, 2])
def test_class_positives_are_noted_only_if_pretraining_runs(trainer, recwarn, steps):
    data = cdl.VectorDataModule(torch.randn(40, 32), np.arange(40).clip(9), val_fraction=0)
    recipe = cdl.Recipe(task="features", positives="class", steps=steps)
    run = recipe.assemble(data)
    trainer(*run.stages, **run.trainer_settings()).fit(run.module, data)

    warned = [str(warning.message) for warning in recwarn]
    noted = run.module.model.summary["notes"]
    noted_quietly = recipe.fit_quietly(data.dataset, data.options).summary["notes"]
    for texts in (warned, noted, noted_quietly):
        assert sum("own positive" in text for text in texts) == min(steps, 1)


@pytest.fixture(scope="module")
def learner(pairs):
    x, partners = pairs(2000)
    return cdl.DictionaryLearner(random_state=0).fit(x, paired=partners)


def test_the_learner_gives_the_trainers_model_which_opens_with_no_code(learner, pairs, trainer):
    x, partners = pairs(2000)
    run = cdl.Recipe().assemble(cdl.VectorDataModule(x, paired=partners, seed=0))
    fit = trainer(*run.stages, max_epochs=None, **run.trainer_settings())
    fit.fit(run.module, run.data)
    assert (run.module.encoder.weight - torch.eye(32)).abs().max() > 0.01

    checkpoint = fit.checkpoint_callback.best_model_path
    reloaded = cdl.SimCDL.load_from_checkpoint(checkpoint)
    for model in (cdl.load(fit.log_dir), cdl.load(checkpoint), reloaded.model):
        np.testing.assert_allclose(model.encode(x).to_dense(), learner.transform(x), atol=1e-4)
    new, new_partners = pairs(200, seed=1)
    (tested,) = trainer().test(reloaded, cdl.VectorDataModule(new, paired=new_partners))
    scores = learner.model_.evaluate(new, paired=new_partners)
    assert tested["test_recall_at_10"] == pytest.approx(scores["recall_at_10"])
    assert scores["recall_at_10"] == recall_of(learner.model_, new, new_partners) > 0.95
    assert scores["recall_at_10_of_input"] == recall(new, new_partners)


def test_decoding_undoes_the_maps(pairs):
    x, partners = pairs(300)
    learner = cdl.DictionaryLearner(32, 32, random_state=0).fit(x, paired=partners)
    np.testing.assert_allclose(learner.inverse_transform(learner.transform(x)), x, atol=0.01)


def test_a_resumed_run_repeats_an_unbroken_one(pairs, trainer):
    x, partners = pairs(400)

    def fit(n_steps, checkpoint=None, partners=partners):
        torch.manual_seed(0)
        layer = cdl.DictionaryLayer(16, 16)
        module = cdl.SimCDL(layer, encoder=torch.nn.Linear(32, 16), schedule="constant")
        data = cdl.VectorDataModule(x, paired=partners, batch_size=64)
        fit = trainer(max_steps=n_steps, max_epochs=-1)
        fit.fit(module, data, ckpt_path=checkpoint)
        return cdl.load(fit.log_dir), fit.checkpoint_callback.best_model_path

    _, checkpoint = fit(7)
    assert torch.equal(fit(12, checkpoint)[0].encode(x).values, fit(12)[0].encode(x).values)
    with pytest.raises(ValueError, match="other data"):
        fit(12, checkpoint, partners[::-1])


def spoiled(x, fault):
    x = x.copy()
    if fault == "missing cells":
        x[np.random.default_rng(0).random(x.shape) < 0.01] = np.nan
    if fault == "wild row":
        x[3] = 1e9
    if fault == "repeated rows":
        x[:300] = x[0]
    if fault == "useless columns":
        x[:, 0] = 7
        x[:, 1] = np.random.default_rng(x.sum().view(np.uint32)).normal(0, 1e4, len(x))
    return x


@pytest.mark.parametrize("fault", ["missing cells", "wild row", "repeated rows", "useless columns"])
def test_untidy_pairs_are_learned(pairs, fault):
    x, partners = (spoiled(rows, fault) for rows in pairs(800))
    model = cdl.DictionaryLearner(random_state=1).fit(x, paired=partners).model_
    new = [spoiled(rows, fault)[300:] for rows in pairs(500, seed=1)]
    assert recall_of(model, *new) > 0.9


def test_few_pairs_get_a_note_on_chance_and_another_task_is_refused(pairs):
    x, partners = pairs(150)
    with pytest.warns(UserWarning, match="Only 15 partner.* 67%"):
        cdl.DictionaryLearner().fit(x, paired=partners)
    with pytest.raises(ValueError, match="'pairs': the task must be 'features'"):
        cdl.DictionaryLearner(task="reconstruct").fit(x, paired=partners)


def test_a_fit_that_does_not_help_gets_a_note(pairs):
    x, partners = pairs(600)
    with pytest.warns(UserWarning, match="no more often than by chance"):
        cdl.DictionaryLearner(random_state=0).fit(x, paired=partners[::-1])
    with pytest.warns(UserWarning, match="the rows as they are 100%"):
        cdl.DictionaryLearner(2, random_state=0).fit(x, paired=x + 0.01 * partners)
    with pytest.warns(UserWarning, match="give it as paired="):
        cdl.DictionaryLearner(steps=0).fit(x, partners)


def test_equal_scores_find_nothing_and_a_repeated_partner_is_one_candidate():
    partners = np.repeat(np.eye(20), 15, axis=0)
    retrieval = Retrieval.between(partners, partners)
    assert retrieval.recall_of_input() == 1
    assert not retrieval.is_found(np.zeros((300, 20))).any()


def test_the_orthogonal_start_finds_a_planted_basis():
    basis = torch.linalg.qr(torch.randn(20, 8)).Q.T
    x = (torch.randn(2000, 8) * (torch.rand(2000, 8) < 0.25)) @ basis
    atoms = orthogonal_start(torch.randn(8, 20), x, sparsity=2)
    assert (basis @ atoms.T).abs().amax(1).min() > 0.99
    atoms = orthogonal_start(torch.randn(20, 20), x, sparsity=2)
    torch.testing.assert_close(atoms @ atoms.T, torch.eye(20))


def test_the_commands_fit_encode_and_test_pairs(command, pairs):
    for name, rows in zip(["x", "partners"], pairs(600), strict=True):
        np.save(f"{name}.npy", rows)
    printed = command(
        "fit", "--data.path", "x.npy", "--data.paired", "partners.npy", "--out", "run"
    )
    assert "600 pairs" in printed and "recall at 10" in printed and "on 60 pairs" in printed
    assert str(Path("partners.npy").resolve()) in Path("run/config.yaml").read_text()

    command("encode", "run", "x.npy", "--out", "codes.npz")
    command("test", "run", "x.npy", "--paired", "partners.npy", "--out", "scores.json")
    scores = json.loads(Path("scores.json").read_text())
    assert scores["recall_at_10"] > 0.85 > 0.2 > scores["recall_at_10_of_input"]


def test_a_streams_map_is_fitted_on_many_pairs_although_it_reuses_its_buffers(pairs, trainer):
    x, partners = map(torch.tensor, pairs(2000))

    def stream():
        buffers = torch.empty(2, 100, 32)
        for batch in torch.stack([x, partners]).split(100, 1):
            yield tuple(buffers.copy_(batch))

    module = Recording()
    trainer(max_epochs=0).fit(module, stream())
    expected = cdl.VectorDataModule(x, paired=partners)
    trainer(max_epochs=0).fit(Recording(), expected)
    assert torch.equal(module.model.preprocessor(x)[0], expected.prepared.preprocessor(x)[0])


def test_too_few_pairs_for_their_width_train_no_encoder(pairs):
    for n_pairs, has_encoder in [(100, False), (200, True)]:
        x, partners = pairs(n_pairs)
        run = cdl.Recipe().assemble(cdl.VectorDataModule(x, paired=partners))
        assert (run.module.encoder is not None) == has_encoder
