"""Exported layers and networks take any batch size, and give the outputs of the originals."""

import pytest
import torch
from helpers import untrained
from torch.testing import assert_close

import routelens
from routelens.routing import ROUTERS

ANY_BATCH = ({0: torch.export.Dim("batch")},)
# At batch 64, each of these is large enough for the kernels.
MODELS = {
    "dense": lambda: (routelens.DenseCapsules(32, 8, 10), (32, 8)),
    "conv": lambda: (routelens.ConvCapsules(8, 4, 3), (6, 6, 5, 8)),
    "capsnet": lambda: (untrained("capsnet-small"), (1, 28, 28)),
    "caps1": lambda: (untrained("caps1", size=12, iterations=2), (1, 12, 12)),
}


def made(name):
    model, shape = MODELS[name]()
    return model.eval(), torch.rand(64, *shape)


def assert_same_outputs(exported, model, inputs):
    for batch in (inputs, inputs[:1], inputs.repeat_interleave(2, 0)):
        with torch.no_grad():
            found, expected = (getattr(each, "outputs", each) for each in (exported(batch), model(batch)))
        assert_close(found, expected, rtol=0, atol=1e-4 * float(expected.abs().max()))


@pytest.mark.parametrize("name", MODELS)
def test_torch_export_with_a_dynamic_batch(name):
    model, inputs = made(name)
    program = torch.export.export(model, (inputs,), dynamic_shapes=ANY_BATCH)
    assert not any("routelens" in str(node.target) for node in program.graph.nodes)
    assert_same_outputs(program.module(), model, inputs)


@pytest.mark.parametrize("name", MODELS)
def test_onnx_export(name, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    model, inputs = made(name)
    torch.onnx.export(model, (inputs,), tmp_path / "model.onnx", dynamic_shapes=ANY_BATCH, input_names=["inputs"])
    session = runtime.InferenceSession(tmp_path / "model.onnx", providers=["CPUExecutionProvider"])
    assert_same_outputs(lambda batch: torch.from_numpy(session.run(None, {"inputs": batch.numpy()})[0]), model, inputs)


@pytest.mark.parametrize("router", [name for name in ROUTERS if name != "dynamic"])
def test_an_exported_layer_returns_a_whole_result(router):
    options = {"tolerance": 0.01} if router == "calibrated" else {}
    layer = routelens.DenseCapsules(40, 8, 10, routing=routelens.Routing(router, 2, options=options))
    poses = torch.rand(64, 40, 8)
    found = torch.export.export(layer, (poses,), dynamic_shapes=ANY_BATCH).module()(poses[:5])
    for name in ("outputs", "activations", "couplings", "vote_sums"):
        assert_close(getattr(found, name), getattr(layer(poses[:5]), name), rtol=1e-3, atol=1e-4)
