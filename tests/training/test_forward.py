"""Training goes through the module's forward, the layer's hooks and the public loss."""

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils.data import DataLoader, TensorDataset

import cdl_lightning as cdl
from cdl_lightning.training import objective


def layer():
    return cdl.DictionaryLayer(64, 40, cdl.OMP(3), torch.Generator().manual_seed(0))


def first_step(trainer, module, rows):
    """The first step's loss, and the gradient of each parameter."""
    gradients = {}

    def record(*_):
        gradients.update({name: p.grad.clone() for name, p in module.named_parameters()})

    run = trainer(LambdaCallback(on_after_backward=record), max_steps=1, limit_val_batches=0)
    run.fit(module, cdl.VectorDataModule(rows, batch_size=32))
    return module.curves["train_loss"][0][1], gradients


class WrittenOut(cdl.SimCDL):
    """The step as a user would write it, with dense codes throughout."""

    def training_step(self, batch, batch_idx):
        loss = cdl.nt_xent(*self(batch.views, batch.mask).chunk(2), temperature=0.5)
        self.curves["train_loss"] = [(0, loss.item())]
        return loss


def with_offset(base):
    class Offset(base):
        """The offset starts at zero, so the codes look unchanged; but each zero has a gradient."""

        def __init__(self, layer):
            super().__init__(layer)
            self.offset = torch.nn.Parameter(torch.zeros(40))

        def forward(self, x, mask=None):
            return super().forward(x, mask) + self.offset

    return Offset(layer())


def with_hook(hook):
    def build(base):
        module = base(layer())
        module.layer.register_forward_hook(hook)
        return module

    return build


def doubled_gradient(_, __, codes):
    codes.register_hook(lambda gradient: 2 * gradient)


@pytest.mark.parametrize(
    "build",
    [
        lambda base: base(layer()),
        with_offset,
        with_hook(lambda _, __, codes: codes.abs()),
        with_hook(lambda _, __, codes: codes.add_(1)),
        with_hook(lambda _, __, codes: codes.mul_(torch.arange(1, 41))),
        with_hook(doubled_gradient),
    ],
    ids=["plain", "forward", "hook", "added in place", "scaled in place", "gradient hook"],
)
def test_a_step_is_nt_xent_of_whatever_forward_gives(trainer, digits, build):
    ours = first_step(trainer, build(cdl.SimCDL), digits[0])
    written_out = first_step(trainer, build(WrittenOut), digits[0])
    torch.testing.assert_close(ours, written_out, rtol=1e-4, atol=1e-5)


def test_validation_follows_a_change_in_place_too(trainer, digits):
    def loss(hook):
        module = with_hook(hook)(cdl.SimCDL)
        return trainer().test(module, cdl.VectorDataModule(digits[0]), verbose=False)[0][
            "test_loss"
        ]

    assert loss(lambda _, __, codes: codes.add_(1)) == pytest.approx(loss(lambda *a: a[2] + 1))


def test_the_public_loss_gets_compact_codes_unless_they_were_changed(trainer, digits, monkeypatch):
    kinds = []

    def spy(z1, *others, **settings):
        kinds.append(type(z1))
        return cdl.nt_xent(z1, *others, **settings)

    monkeypatch.setattr(objective, "nt_xent", spy)
    first_step(trainer, cdl.SimCDL(layer()), digits[0])
    first_step(trainer, with_offset(cdl.SimCDL), digits[0])
    assert kinds == [cdl.Codes, torch.Tensor]


def test_the_accuracy_and_the_monitor_add_up_unequal_batches_of_each_loader(trainer, digits):
    x, y, new, truth = digits
    module = cdl.SimCDL(layer())
    run = trainer(cdl.AtomAssignment(), cdl.DictionaryMonitor(), max_epochs=0)
    run.fit(module, cdl.VectorDataModule(x, y))
    parts = [(np.tile(new, (2, 1)), np.tile(truth, 2)), (new[:30] + 5, truth[:30])]
    parts[0][0][1200:] = 16 - parts[0][0][1200:]  # The last rows are unlike the first.
    loaders = [DataLoader(TensorDataset(*map(torch.tensor, part)), 500) for part in parts]

    results = run.test(module, loaders, verbose=False)
    for number, (result, (rows, labels)) in enumerate(zip(results, parts, strict=True)):
        logged = {name.removesuffix(f"/dataloader_idx_{number}"): v for name, v in result.items()}
        assert logged["test_accuracy"] == pytest.approx(
            (module.model.predict(rows) == labels).mean()
        )
        unit_rows = module.model.preprocess(torch.tensor(rows).double())[0].numpy()
        error = np.linalg.norm(module.model.anomaly_score(rows)) / np.linalg.norm(unit_rows)
        assert logged["test_reconstruction_error"] == pytest.approx(error, rel=1e-5)


def test_a_trainer_that_is_used_again_reads_the_loader_that_it_is_given(trainer, digits):
    x, y = digits[:2]
    run = trainer(cdl.AtomAssignment(), max_epochs=0)
    run.fit(cdl.SimCDL(layer()), cdl.VectorDataModule(x, y))
    module = cdl.SimCDL(layer())
    run.fit(module, DataLoader(TensorDataset(torch.tensor(x[y < 3]), torch.tensor(y[y < 3])), 64))
    assert module.model.classes.tolist() == [0, 1, 2]


class LooksAgain(cdl.SimCDL):
    """Its further calls of the layer change nothing."""

    def __init__(self, layer, width=3, **settings):
        super().__init__(layer, **settings)
        self.save_hyperparameters("width")

    def forward(self, x, mask=None):
        self.layer.encode(x[:4])
        codes = super().forward(x, mask)
        with torch.no_grad():
            self.layer(x - self.layer.decode(codes))
        return codes + 0


def test_the_loss_follows_the_call_that_made_the_codes(trainer, digits):
    looking = first_step(trainer, LooksAgain(layer(), reconstruction=10), digits[0])
    plain = first_step(trainer, cdl.SimCDL(layer(), reconstruction=10), digits[0])
    torch.testing.assert_close(looking, plain, rtol=1e-4, atol=1e-5)


def test_a_projection_head_trains_beside_a_memory_of_negatives(trainer, digits):
    class Projected(cdl.SimCDL):
        def __init__(self):
            super().__init__(layer(), negatives=cdl.MomentumQueue())
            self.projection = torch.nn.Linear(40, 8)

        def forward(self, x, mask=None):
            return self.projection(super().forward(x, mask))

    _, gradients = first_step(trainer, Projected(), digits[0])
    assert gradients["projection.weight"].any()
    assert gradients["layer.weight"].any()


def test_a_rank_s_share_of_a_batch_may_be_empty(trainer, digits, monkeypatch):
    x, y, new, truth = digits
    module = cdl.SimCDL(layer())
    run = trainer(cdl.AtomAssignment(), cdl.DictionaryMonitor(), max_epochs=0)
    run.fit(module, cdl.VectorDataModule(x, y))
    shares = iter([slice(None), slice(0)])
    monkeypatch.setattr("cdl_lightning.base.ranks.Ranks.share", lambda *_: next(shares))
    (result,) = run.test(module, cdl.VectorDataModule(new[:400], truth[:400]), verbose=False)
    expected = (module.model.predict(new[:200]) == truth[:200]).mean()
    assert result["test_accuracy"] == pytest.approx(expected)
