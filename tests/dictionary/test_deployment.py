import numpy as np
import pytest
import torch

import cdl_lightning as cdl

BATCH = torch.export.Dim("batch")


@pytest.fixture
def layer():
    layer = cdl.DictionaryLayer(16, 40, cdl.OMP(4))
    layer.weight.data *= 1 + torch.rand(40, 1)
    return layer


@pytest.mark.parametrize("masked", [False, True])
def test_compiled_codes_and_gradients_equal_the_plain_ones(layer, masked):
    layer.coder.non_negative = masked
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager", dynamic=True)
    for n_rows in (5, 9):
        x, results = torch.randn(n_rows, 16, requires_grad=True), []
        mask = torch.rand(n_rows, 16) > 0.2 if masked else None
        for module in (layer, compiled):
            z = module(x, mask)
            results.append((z, *torch.autograd.grad(z.sin().sum(), (x, layer.weight))))
        torch.testing.assert_close(*results)


def test_an_exported_layer_takes_any_batch_and_still_refuses_bad_rows(layer):
    program = torch.export.export(layer, (torch.randn(5, 16),), dynamic_shapes=({0: BATCH},))
    torch.export.save(program, "layer.pt2")
    exported, x = torch.export.load("layer.pt2").module(), torch.randn(300, 16)
    for rows in (x, x[:1]):
        torch.testing.assert_close(exported(rows), layer(rows))
    with pytest.raises(ValueError, match="row 0, column 0 is nan"):
        exported(x * torch.nan)


@pytest.mark.parametrize("masked", [False, True])
def test_onnxruntime_gives_the_same_codes(layer, masked):
    onnxruntime = pytest.importorskip("onnxruntime")
    layer, x = (
        part.to(torch.float64 if masked else torch.float32) for part in (layer, torch.randn(50, 16))
    )
    x[0], x[1] = 0, 3 * layer.atoms[7].detach()
    given = (x, torch.rand(50, 16) > 0.2)[: 1 + masked]
    sample, shapes = tuple(t[:5] for t in given), ({0: BATCH},) * len(given)
    torch.onnx.export(
        layer.eval(), sample, "layer.onnx", dynamo=True, dynamic_shapes=shapes, external_data=False
    )
    session = onnxruntime.InferenceSession("layer.onnx")
    feed = {spec.name: t.numpy() for spec, t in zip(session.get_inputs(), given, strict=True)}
    np.testing.assert_allclose(session.run(None, feed)[0], layer(*given).detach(), atol=1e-4)


@pytest.mark.parametrize("coder", [cdl.ShortlistOMP(4), cdl.Lasso(0.5)], ids=repr)
def test_other_compiled_coders_stay_out_of_the_graph(coder):
    layer = cdl.DictionaryLayer(24, 300, coder)
    x = torch.randn(200, 24)
    torch.testing.assert_close(torch.compile(layer, backend="aot_eager")(x), layer(x))
