"""A researcher's own loaders, encoders, augmentations and modules."""

from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint, StochasticWeightAveraging
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.utils import data as td

import cdl_lightning as cdl


def layer(n_features=64):
    return cdl.DictionaryLayer(n_features, 60, cdl.OMP(4))


def stages():
    return cdl.AtomAssignment(), cdl.KSVDRefinement(4), cdl.DictionaryMonitor()


def pairs(x, y):
    return td.TensorDataset(torch.as_tensor(x), torch.as_tensor(y))


def network():
    convolution = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(0.1)
    return nn.Sequential(*convolution, nn.Flatten(), nn.Linear(144, 32))


def images(x):
    return x.reshape(-1, 1, 8, 8) / 16


class Stream(td.IterableDataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __iter__(self):
        return zip(self.x, self.y, strict=True)


class OwnData(LightningDataModule):
    def __init__(self, x, y):
        super().__init__()
        self.x, self.y = x, y

    def setup(self, stage):
        self.parts = pairs(self.x[:800], self.y[:800]), pairs(self.x[800:], self.y[800:])

    def train_dataloader(self):
        return td.DataLoader(self.parts[0], 100, shuffle=True)

    def val_dataloader(self):
        return td.DataLoader(self.parts[1], 33)


@pytest.mark.parametrize(
    ("build", "settings", "n_held_out"),
    [
        (lambda x, y: td.DataLoader(pairs(x, y), 128, shuffle=True, drop_last=True), {}, 84),
        (lambda x, y: td.DataLoader(Stream(x, y), 128), {"positives": "neighbours"}, 84),
        (lambda x, y: td.DataLoader(pairs(x, y), 899), {"negatives": cdl.MemoryBank()}, 84),
        (OwnData, {"positives": "class"}, 100),
    ],
)
def test_any_loader_trains_a_classifier(trainer, digits, build, settings, n_held_out):
    x, y, new, truth = digits
    module, run = cdl.SimCDL(layer(), **settings), trainer(*stages())
    run.fit(module, build(x, y))
    model = cdl.load(run.log_dir)
    assert (model.predict(new) == truth).mean() > 0.93 and module.curves["train_loss"]
    assert model.summary["held_out"]["rows"] == n_held_out


def test_the_stages_see_only_the_rows_that_the_sampler_draws(trainer, digits):
    x, y = digits[:2]
    for sampler in (
        td.SubsetRandomSampler(np.flatnonzero(y < 3).tolist()),
        td.WeightedRandomSampler((y < 3).tolist(), 50),
    ):
        module = cdl.SimCDL(layer())
        trainer(cdl.AtomAssignment()).fit(module, td.DataLoader(pairs(x, y), 64, sampler=sampler))
        assert module.model.classes.tolist() == [0, 1, 2]
        assert len(module.fit_state.dataset.rows) == (y < 3).sum()


def test_loaders_that_cannot_serve_are_named(trainer, digits):
    x = torch.as_tensor(digits[0])
    for loader, message in (
        (iter(td.DataLoader(x, 64)), "needs labels"),
        (td.DataLoader([{"x": row} for row in x], 64), r"x or \(x, y\).*dict"),
        (td.DataLoader(x, 64), "needs labels"),
    ):
        with pytest.raises(ValueError, match=message):
            trainer(*stages()).fit(cdl.SimCDL(layer()), loader)


@pytest.mark.parametrize("own_loader", [False, True])
def test_an_encoder_is_trained_saved_and_given_back(trainer, digits, own_loader):
    x, y, new, truth = images(digits[0]), digits[1], images(digits[2]), digits[3]
    encoder = network()
    first = encoder[0].weight.detach().clone()
    module = cdl.SimCDL(cdl.DictionaryLayer(32, 60, cdl.OMP(1)), encoder=encoder, positives="class")
    run = trainer(*stages(), cdl.ResidualContrast(60), max_epochs=8)
    run.fit(module, td.DataLoader(pairs(x, y), 128) if own_loader else cdl.VectorDataModule(x, y))
    assert not torch.equal(first, encoder[0].weight)
    model, final = cdl.load(run.log_dir, encoder=network()), Path(run.log_dir, "final.ckpt")
    assert (model.predict(new) == truth).mean() > 0.9
    torch.testing.assert_close(model.encoder.state_dict(), encoder.state_dict())
    features = encoder.eval()(torch.as_tensor(new[:20]))
    torch.testing.assert_close(model.encode(new[:20]).to_dense().float(), module.layer(features))
    expected = model.predict_proba(new)
    nn.init.zeros_(encoder[0].weight)
    restored = cdl.SimCDL.load_from_checkpoint(final, encoder=network())
    for other in (module.model, restored.model, cdl.load(final, encoder=network())):
        np.testing.assert_array_equal(other.predict_proba(new), expected)
    for opening in (lambda: cdl.load(run.log_dir), lambda: cdl.SimCDL.load_from_checkpoint(final)):
        with pytest.raises(ValueError, match=r"encoder \(Sequential\).*encoder=\.\.\."):
            opening()
    with pytest.raises(ValueError, match="unlike the one"):
        cdl.load(run.log_dir, encoder=nn.Linear(64, 32))


def test_a_function_sees_each_view_in_the_samples_shape(trainer, digits):
    seen = []

    def augment(batch):
        seen.append(batch.shape)
        return batch.add_(1)

    x = images(digits[0])
    data = cdl.VectorDataModule(x, batch_size=50, augment=augment, val_fraction=0)
    trainer(max_steps=1).fit(cdl.SimCDL(layer()), data)
    assert seen == [(50, 1, 8, 8)] * 2 and np.array_equal(x, images(digits[0]))
    with pytest.raises(ValueError, match="must keep the batch's size"):
        trainer().fit(cdl.SimCDL(layer()), cdl.VectorDataModule(x, augment=lambda b: b[..., :4]))


@pytest.mark.parametrize("own_loader", [False, True])
def test_a_run_with_an_encoder_and_a_function_resumes_exactly(trainer, digits, own_loader):
    x, y = images(digits[0][:300]), digits[1][:300]

    def fit(*extra, ckpt_path=None):
        module = cdl.SimCDL(layer(32), encoder=network(), augment=lambda b: b + torch.rand_like(b))
        data = td.DataLoader(pairs(x, y), 100) if own_loader else cdl.VectorDataModule(x, y)
        trainer(*stages(), *extra, max_epochs=3).fit(module, data, ckpt_path=ckpt_path)
        return module.model.predict_proba(x)

    expected = fit(ModelCheckpoint("epochs", "{epoch}", save_top_k=-1))
    np.testing.assert_array_equal(fit(ckpt_path="epochs/epoch=0.ckpt"), expected)


class Own(LightningModule):
    def __init__(self, front=None):
        super().__init__()
        self.front, self.dictionary, self.model = front or nn.Identity(), layer(), nn.Linear(60, 10)

    def training_step(self, batch, _):
        codes = self.dictionary(self.front(batch[0]))
        return nn.functional.cross_entropy(self.model(codes), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-3)


class OwnWithForward(Own):
    def forward(self, x):
        return self.dictionary.encode(self.front(x))


@pytest.mark.parametrize("own_loader", [False, True])
@pytest.mark.parametrize("has_front", [False, True])
def test_the_stages_serve_a_module_of_one_s_own(trainer, digits, has_front, own_loader):
    x, y, new, truth = digits

    def build():
        return OwnWithForward(nn.Linear(64, 64)) if has_front else Own()

    def fit(**resume):
        module, run = build(), trainer(*stages())
        data = td.DataLoader(pairs(x, y), 128) if own_loader else cdl.VectorDataModule(x, y)
        run.fit(module, data, **resume)
        return module, run.log_dir

    module, folder = fit()
    model = cdl.load(folder, encoder=build() if has_front else None)
    assert (model.predict(new) == truth).mean() > 0.9 and isinstance(module.model, nn.Linear)
    assert torch.equal(model.layer.weight, module.dictionary.weight)
    again = fit(ckpt_path=f"{folder}/final.ckpt")[0]
    assert torch.equal(again.fit_state.model.atoms, model.atoms)


def test_a_module_that_hides_what_feeds_its_layer_is_refused(trainer, digits):
    with pytest.raises(ValueError, match=r"define forward\(x\)"):
        trainer(*stages()).fit(Own(nn.Linear(64, 64)), cdl.VectorDataModule(*digits[:2]))
    with pytest.raises(ValueError, match=r"one DictionaryLayer.*has 2"):
        trainer(*stages()).fit(Own(layer()), cdl.VectorDataModule(*digits[:2]))


def test_test_and_predict_use_the_trained_model_on_every_row(trainer, digits):
    x, y, new, truth = digits
    new, truth = 3 * new[truth != 4] + 2, truth[truth != 4]
    steps = cdl.Preprocessing(centre=True, scale="common")
    module, run, data = cdl.SimCDL(layer()), trainer(*stages()), None
    run.fit(module, data := cdl.VectorDataModule(x, y, preprocessing=steps))
    expected = module.model.predict(new)
    own = td.DataLoader(pairs(new, truth), batch_size=100)
    for source in (cdl.VectorDataModule(new, truth), own):
        (result,) = run.test(module, source, verbose=False)
        assert result["test_accuracy"] == pytest.approx((expected == truth).mean())
        assert np.array_equal(np.concatenate(run.predict(module, source)), expected)
    (result,) = run.test(datamodule=data, ckpt_path="best", verbose=False)
    assert result["test_accuracy"] == pytest.approx(module.model.summary["held_out"]["value"])


def test_the_rate_finder_and_weight_averaging_set_the_rate(trainer, digits):
    rates = []

    class Watched(cdl.SimCDL):
        def on_before_optimizer_step(self, optimizer):
            rates.append(optimizer.param_groups[0]["lr"])

    module, data, run = Watched(layer()), cdl.VectorDataModule(digits[0]), trainer(max_epochs=7)
    finder = Tuner(run).lr_find(module, data, min_lr=1e-5, max_lr=0.1, num_training=40)
    np.testing.assert_allclose(np.diff(np.log(rates[1:])), np.log(1e4) / 40, rtol=0.06)
    rates.clear()
    run.fit(module, data)
    assert rates[0] == pytest.approx(finder.suggestion()) and rates[-1] < rates[0] / 10
    averaging = StochasticWeightAveraging(0.05, swa_epoch_start=2, annealing_epochs=1)
    trainer(averaging, max_epochs=5).fit(Watched(layer()), data)
    assert rates[-1] == pytest.approx(0.05)


def test_a_network_that_learned_the_held_out_labels_gets_no_score(trainer, digits):
    class Keeping(OwnWithForward):
        def training_step(self, batch, number):
            self.losses = [super().training_step(batch, number)]
            return self.losses[0]

    module = Keeping(nn.Linear(64, 64))
    trainer(*stages()).fit(module, td.DataLoader(pairs(*digits[:2]), 128))
    model = module.fit_state.model
    assert model.summary["held_out"] is None and model.encoder.fit_state is None


def test_a_loader_s_float_labels_are_classes_and_its_ids_are_passed_over(trainer, digits):
    x, y = digits[:2]
    module, run = cdl.SimCDL(layer()), trainer(*stages())
    run.fit(module, loader := td.DataLoader(pairs(x, y.astype(float)), 128))
    assert run.test(module, loader, verbose=False)[0]["test_accuracy"] > 0.9
    numbered = td.DataLoader(pairs(np.tile(x, (6, 1)), np.arange(5400)), 128)
    trainer(max_steps=2).fit(module, numbered)
    with pytest.raises(ValueError, match=r"needs labels.*5,400 different"):
        trainer(*stages()).fit(module, numbered)


@pytest.mark.parametrize("float_type", [torch.float32, torch.float64])
def test_a_stage_loads_rows_in_the_type_of_the_atoms(trainer, digits, float_type):
    types = []

    class Looker(cdl.Stage):
        def run(self, state):
            types.append((state.rows.load()[0].dtype, state.atoms("cpu").dtype))

    precision = "64-true" if float_type == torch.float64 else "32-true"
    for rows_type in ("float32", "float64"):
        data = cdl.VectorDataModule(digits[0].astype(rows_type), digits[1])
        run = trainer(Looker(), max_epochs=0, precision=precision)
        run.fit(cdl.SimCDL(cdl.DictionaryLayer(64, 20)), data)
    assert types == [(float_type, float_type)] * 2
