import copy
import math
import random

import pytest
import torch
from foreign import styles
from foreign.styles import N, changed
from torch import nn

import routelens
from routelens.routing import ROUTERS
from routelens.routing.routers.dynamic import Dynamic


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def kinds(model, x=None, *more):
    return [(each.kind, each.layer) for each in routelens.check(model, torch.randn(3, N, N) if x is None else x, *more)]


def masked(self, b):
    return b.masked_fill(torch.arange(N) == 0, -math.inf).softmax(2) * (torch.arange(N) < 3).view(N, 1).float()


@pytest.mark.parametrize(
    "style",
    [
        *styles.SOUND,
        changed(styles.Plain, normalise=masked),
        changed(styles.Plain, normalise=lambda self, b: (b - b.max()).softmax(2)),
        changed(styles.Plain, start=lambda self, u: torch.randn(u.shape[:3]) * random.random()),
        changed(styles.Plain, squash=lambda self, s: nn.functional.layer_norm(s, (N,))),
        lambda: styles.Plain(scale=0.005),
        lambda: nn.Sequential(styles.Plain(scale=0.005), nn.BatchNorm1d(N), styles.Plain()),
        lambda: nn.Sequential(nn.BatchNorm1d(N), nn.Dropout(), styles.Plain()),
    ],
)
def test_sound_models_raise_no_alarm(style):
    assert kinds(style()) == []


def cancelling(self, r, a):
    return r * a / (r * a).sum(2, keepdim=True)


FAULTS = [
    ("softmax-axis", changed(styles.Repeated, axis=2)),
    ("softmax-axis", changed(styles.Convolutional, axis=1)),
    ("softmax-axis", changed(styles.Marked, normalise=lambda self, b: b.softmax(1))),
    ("batch-leak", styles.Shared),
    ("batch-leak", lambda: styles.Shared(scale=0.005)),
    ("squash-axis", changed(styles.Plain, squash=lambda self, s: styles.squash(s, 1))),
    ("squash-axis", changed(styles.Plain, forward=lambda self, x: styles.Plain.forward(self, styles.squash(x, 1)))),
    ("ignored-activations", changed(styles.EM, weigh=cancelling)),
    ("ignored-activations", changed(styles.EM, weigh=lambda self, r, a: r)),
    ("no-routing", changed(styles.Plain, update=lambda self, b, agreement: b)),
    ("no-routing", changed(styles.Plain, update=lambda self, b, agreement: b + agreement.sum(2, keepdim=True))),
    ("dead-capsules", lambda: styles.Plain(scale=1e-5)),
]


@pytest.mark.parametrize(("kind", "style"), FAULTS)
def test_each_fault_is_named_alone(kind, style):
    assert kinds(style()) == [(kind, "layer")]


def test_a_softmax_over_the_batch_is_two_faults():
    model = changed(styles.Plain, normalise=lambda self, b: b.softmax(0))()
    assert kinds(model) == [("softmax-axis", "layer"), ("batch-leak", "layer")]


def test_only_the_layer_that_leaks_is_named():
    assert kinds(nn.Sequential(styles.Plain(), styles.Shared(), styles.Plain())) == [("batch-leak", "1")]


def test_one_dead_capsule_among_living_ones():
    model = styles.Plain()
    model.weight.data[:, 0] = 0
    [finding] = routelens.check(model, torch.randn(3, N, N))
    assert finding.message.startswith("1 of 4 capsules are dead")


def test_weights_that_are_not_finite():
    model = styles.Plain()
    model.weight.data[0] = math.nan
    [finding] = routelens.check(model, torch.randn(3, N, N))
    assert finding.kind == "not-finite" and "weight" in finding.evidence


def test_a_model_with_two_inputs():
    def forward(self, x, a):
        self.batch = len(x)
        return self.route(torch.einsum("ijdk,bik->bijd", self.weight, x), a)

    inputs = torch.randn(3, N, N), torch.rand(3, N, 1)
    assert kinds(changed(styles.EM, forward=forward)(), *inputs) == []
    assert kinds(changed(styles.EM, forward=forward, weigh=cancelling)(), *inputs) == [("ignored-activations", "layer")]


def test_the_model_and_the_generators_are_left_as_they_were():
    def forward(self, x):
        self.calls += 1
        return styles.OnePass.forward(self, x.mul_(2))

    model = nn.Sequential(nn.Identity(), changed(styles.OnePass, forward=forward)(), nn.BatchNorm1d(N).eval())
    model[1].register_buffer("calls", torch.zeros(()))
    x = torch.randn(3, N, N)
    state, given, generators = copy.deepcopy(model.state_dict()), x.clone(), (torch.get_rng_state(), random.getstate())
    routelens.check(model, x)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert [module.training for module in model] == [True, True, False] and model[1].seen == []
    assert all(weight.grad is None for weight in model.parameters()) and torch.equal(x, given)
    assert torch.equal(torch.get_rng_state(), generators[0]) and random.getstate() == generators[1]


def ours(arch, router, **options):
    task = routelens.Task(tuple("abc"), (1, 32, 32), 32)
    return routelens.build(arch, task, routelens.Routing(router, **options)), torch.rand(2, 1, 32, 32)


@pytest.mark.parametrize("arch", ["capsnet-small", "caps1"])
@pytest.mark.parametrize("router", [*ROUTERS, "random"])
def test_our_own_routers_raise_no_alarm(arch, router):
    assert kinds(*ours(arch, router)) == []


def test_faults_in_our_own_layers(monkeypatch):
    assert kinds(*ours("capsnet-small", "uniform")) == [("no-routing", "classes")]
    assert kinds(*ours("capsnet-small", "dynamic", iterations=1)) == [("no-routing", "classes")]
    assert kinds(*ours("capsnet-small", "sda", options={"global_mean": True})) == [("batch-leak", "classes")]

    def combine(self, children, links, previous):
        sums = children.votes.weighted_sum(links)
        return routelens.Parents(sums / sums.norm(dim=-1, keepdim=True))

    monkeypatch.setitem(ROUTERS, "bad", changed(Dynamic, links=lambda self, b: b.softmax(-2), combine=combine))
    assert kinds(*ours("capsnet-small", "bad")) == [("softmax-axis", "classes"), ("nan-at-zero", "classes")]


@pytest.mark.parametrize(
    ("model", "images", "message"),
    [
        (nn.Flatten(), torch.ones(2, N, N), "no routing was found"),
        (styles.Plain(), torch.full((2, N, N), math.nan), "inputs hold NaN"),
        (styles.Plain(), [], "no examples"),
        ("ckpt.pt", torch.ones(2, N, N), "must be a torch.nn.Module"),
    ],
)
def test_bad_input(model, images, message):
    with pytest.raises(routelens.InputError, match=message):
        routelens.check(model, images)


def test_a_transposed_mark_at_equal_sizes():
    model = changed(styles.Plain, normalise=lambda self, b: routelens.mark(b.softmax(2).mT).mT)()
    model(x := torch.randn(3, N, N))
    [finding], sums = routelens.check(model, x), model.seen[-1].sum(1)
    assert finding.kind == "softmax-axis" and "inputs= and outputs=" in finding.fix
    assert f"between {sums.min():.4g} and {sums.max():.4g}" in finding.evidence
