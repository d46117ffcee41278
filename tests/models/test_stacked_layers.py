"""`resnet34-caps` with several capsule layers."""

import pytest
import torch
from helpers import untrained
from torch.testing import assert_close

import routelens
from routelens.models.registry import ARCHITECTURES
from routelens.routing import ROUTERS
from routelens.routing.maths import length

SMALL = {"size": 8, "stem": "small"}


@pytest.mark.parametrize("router", [*ROUTERS, "uniform"])
@pytest.mark.parametrize("layers", [2, 5])
def test_lengths_and_gradients_neither_vanish_nor_explode(router, layers):
    iterations = 3 if router == "variational-bayes" else 10  # with more, one of its outputs takes every input
    routing = routelens.Routing(router, iterations, options=ARCHITECTURES["resnet34-caps"].router_options.get(router))
    model = routelens.build(
        "resnet34-caps", routelens.Task(tuple("0123456789"), (1, 8, 8), 8), routing, stem="small", capsule_layers=layers
    )
    outcome = model.run(torch.rand(8, 1, 8, 8))
    assert all(0.001 < length(result.outputs).mean() < 50 for result in outcome.routed.values())
    # The scores of these two come through weights that start at 0, so the first step's gradient is taken from a pose.
    answer = (
        outcome.routed["classes"].outputs[..., 0]
        if router in ("self-routing", "inverted-attention")
        else outcome.scores
    )
    (gradient,) = torch.autograd.grad(answer[:, 0].sum(), model.layer1.weight)
    assert gradient.norm() > 1e-4


@pytest.mark.parametrize("router", ["dynamic", "leave-one-out"])
def test_three_layers_learn(router, tmp_path):
    settings = {"arch": "resnet34-caps", "stem": "small", "capsule_layers": 3, "steps": 60, "batch_size": 32}
    model = routelens.train(tmp_path / "m.pt", **settings, router=router, validation=0.1, device="cpu")
    assert model.info["history"][-1]["accuracy"] > 0.5
    images = torch.rand(2, 1, 28, 28)
    assert torch.equal(routelens.load(tmp_path / "m.pt")(images), model(images))


def test_a_checkpoint_without_gains_runs_as_a_plain_stack_even_when_saved_again(tmp_path):
    model = untrained("resnet34-caps", capsule_layers=2, **SMALL).eval()
    routelens.save(model, tmp_path / "m.pt")
    contents = torch.load(tmp_path / "m.pt")
    contents["weights"] = {name: x for name, x in contents["weights"].items() if not name.endswith(".gain")}
    torch.save(contents, tmp_path / "m.pt")
    routelens.save(routelens.load(tmp_path / "m.pt"), tmp_path / "again.pt")

    images = torch.rand(2, 1, 8, 8)
    poses = model.stem(model.prepare(images)).outputs
    for layer in (model.layer1, model.classes):
        poses = routelens.route(torch.einsum("ijdk,bik->bijd", layer.weight, poses)).outputs
    for name in ("m.pt", "again.pt"):
        assert_close(routelens.load(tmp_path / name)(images), length(poses), rtol=1e-4, atol=0)


def test_one_layer_is_not_rescaled_and_its_weights_can_start_a_stack():
    single, stack = (untrained("resnet34-caps", capsule_layers=layers, **SMALL) for layers in (1, 3))
    assert type(single.classes) is routelens.DenseCapsules
    stack.load_state_dict(single.state_dict(), strict=False)
    assert torch.equal(stack.classes.weight, single.classes.weight) and stack.classes.gain == stack.layer1.gain == 4
