"""A router's own weights are trained and saved, or the router is refused."""

from copy import deepcopy
from dataclasses import field

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import routelens
from routelens import DenseCapsules, InputError, Router, Routing
from routelens.routing import ROUTERS

TASK = routelens.Task(tuple("abc"), (1, 20, 20), 20)


@pytest.fixture(autouse=True)
def forget_the_router():
    yield
    ROUTERS.pop("mine", None)


def register(base, **members):
    return routelens.register_router("mine")(type("Mine", (base,), members))


class Gate(Router):
    def build(self, inputs, input_dim, outputs, dim):
        self.gate, self.noise, self.width = nn.Linear(input_dim, outputs), torch.randn(outputs), dim

    def score(self, children, parents, logits):
        return self.gate(children.poses) + self.noise / self.width


class Mapped(Router):
    """It needs the module `map`."""

    def score(self, children, parents, logits):
        return children.votes.agreement(self.map(parents.poses))


def set_map(self, *arguments):
    self.map = nn.Linear(16, 16)


class Sharpened(Router):
    def score(self, children, parents, logits):
        return self.sharpness * children.votes.agreement(parents.poses)


WAYS = {
    "build": lambda: register(Gate),
    "parameter in the class": lambda: register(Sharpened, sharpness=nn.Parameter(torch.tensor(2.0))),
    "module in the class": lambda: register(Mapped, map=nn.Linear(16, 16)),
    "post_init": lambda: register(Mapped, __post_init__=set_map),
    "field": lambda: register(
        Mapped, __annotations__={"map": nn.Module}, map=field(default_factory=lambda: nn.Linear(16, 16))
    ),
    "learned": lambda: register(
        Sharpened,
        __annotations__={"sharpness": float},
        sharpness=1.0,
        learned=staticmethod(lambda outputs: {"sharpness": torch.rand(outputs)}),
    ),
}


def network(router="mine", arch="capsnet-small"):
    torch.manual_seed(1)
    return routelens.build(arch, TASK, Routing(router))


@pytest.mark.parametrize("way", WAYS)
def test_weights_are_trained_and_saved(way, tmp_path):
    WAYS[way]()
    model, images = network(), torch.rand(2, 1, 20, 20)
    before = deepcopy(dict(model.classes.learned.named_parameters()))
    model(images)[:, 0].sum().backward()
    torch.optim.Adam(model.parameters(), 0.01).step()
    assert before and not any(torch.equal(model.classes.learned.get_parameter(k), v) for k, v in before.items())
    routelens.save(model, tmp_path / "m.pt")
    WAYS[way]()
    assert_close(routelens.load(tmp_path / "m.pt")(images), model(images), rtol=0, atol=0)


@pytest.mark.parametrize("way", WAYS)
def test_a_router_uses_up_no_random_numbers(way):
    WAYS[way]()
    found = []
    for router in ("dynamic", "mine"):
        model = network(router, "caps1")
        model(torch.ones(2, 1, 20, 20))
        found.append([{k: v for k, v in model.named_parameters() if ".learned." not in k}, torch.rand(3)])
    assert_close(*found, rtol=0, atol=0)
    first, second = (next(layer.learned.parameters()) for layer in (model.layer1, model.layer2))
    assert first.data_ptr() != second.data_ptr()


def test_the_seed_decides_a_routers_weights():
    register(Gate)
    first, again, other = (
        layer.learned.gate.weight
        for layer in (network().classes, network().classes, DenseCapsules(32, 8, 3, 16, "mine"))
    )
    assert torch.equal(first, again) and not torch.equal(first, other)


def test_a_new_default_does_not_change_a_checkpoint(tmp_path):
    register(Sharpened, __annotations__={"sharpness": float}, sharpness=50.0)
    model, images = network(), torch.rand(2, 1, 20, 20)
    scores = model(images)
    routelens.save(model, tmp_path / "m.pt")
    register(Sharpened, __annotations__={"sharpness": float}, sharpness=0.1)
    assert not torch.equal(network()(images), scores)
    assert torch.equal(routelens.load(tmp_path / "m.pt")(images), scores)


def test_stating_every_option_keeps_attentions_learned_start(tmp_path):
    model = routelens.build("resnet34-caps", TASK, Routing("attention"), stem="two-layer").eval()
    routelens.save(model, tmp_path / "m.pt")
    images = torch.rand(2, 1, 20, 20)
    assert_close(routelens.load(tmp_path / "m.pt")(images), model(images))


@pytest.mark.parametrize(("way", "opens"), [("parameter in the class", True), ("build", False)])
def test_only_weights_that_early_checkpoints_lacked_may_be_missing(way, opens):
    WAYS[way]()
    model = network()
    weights = {name: tensor for name, tensor in model.state_dict().items() if ".learned." not in name}
    assert (not model.load_state_dict(weights, strict=False).missing_keys) == opens


def test_weights_that_would_be_lost_are_refused(tmp_path):
    register(Mapped, build=lambda self, *sizes: setattr(self, "maps", [nn.Linear(2, 2)]))
    with pytest.raises(InputError, match="'maps' would not be trained or saved"):
        network()
    register(Mapped, prepare=lambda self, children: set_map(self) or children)
    with pytest.raises(InputError, match="makes 'map' while it routes"):
        network()(torch.rand(1, 1, 20, 20))
    outside = nn.Linear(16, 16)
    register(Mapped, map=lambda self, poses: outside(poses))
    with pytest.raises(InputError, match="weight that is not its own"):
        routelens.train(tmp_path / "m.pt", data="sample", arch="capsnet-small", router="mine", steps=1, device="cpu")


def test_a_router_that_needs_training_is_refused_where_it_had_none():
    register(Gate)
    with pytest.raises(InputError, match="use it in DenseCapsules"):
        routelens.route(torch.randn(4, 3, 2), "mine")
    model = network("dynamic")
    with pytest.raises(InputError, match="not trained with it"), routelens.rerouted(model, router="mine"):
        model(torch.rand(1, 1, 20, 20))


def test_a_router_that_works_untrained_is_the_same_on_every_call():
    register(Gate, works_untrained=True)
    votes, poses = torch.randn(2, 4, 3, 2).double(), torch.randn(2, 4, 5).double()
    assert torch.equal(*(routelens.route(votes, "mine", poses=poses).couplings for _ in range(2)))
    with pytest.raises(InputError, match="give poses="):
        routelens.route(votes, "mine")
    with pytest.raises(InputError, match="poses must have shape"):
        routelens.route(votes, "mine", poses=poses[0])


def test_children_are_still_a_pair_and_keep_their_poses():
    def prepare(self, children):
        votes, activations = children
        return routelens.Children(type(votes)(2 * votes.tensor), activations)

    register(Gate, prepare=prepare)
    layer, poses = DenseCapsules(4, 5, 3, 2, "mine"), torch.randn(2, 4, 5)
    assert_close(layer(poses).links[-1], (layer.learned.gate(poses) + layer.learned.noise / 2).softmax(-1))
