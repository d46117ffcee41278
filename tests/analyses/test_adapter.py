"""What the adapter promises of a user's model: every layer is seen, every count is fair, and no mark is left."""

import copy
import math
import random
from argparse import Namespace

import numpy as np
import pandas as pd
import pytest
import torch
import two_layers
from foreign import styles
from foreign.styles import N, changed
from helpers import captured, measured, untrained
from torch import nn

import routelens


class Mixed(nn.Module):
    """One of our layers, and a call of `route`. Both are large enough for a kernel at a batch of 64."""

    def __init__(self):
        super().__init__()
        self.dense, self.weight = routelens.DenseCapsules(32, 4, 32, 16), nn.Parameter(torch.randn(32, 10, 16, 16))

    def forward(self, poses):
        votes = torch.einsum("ijdk,bik->bijd", self.weight, self.dense(poses).outputs)
        return routelens.route(votes).activations


@pytest.mark.parametrize("batch", [8, 64])
def test_our_layer_beside_a_call_of_route(batch):
    assert routelens.entropy(Mixed(), torch.randn(batch, 32, 4)).layer.tolist() == ["dense", "layer"]


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared = routelens.DenseCapsules(N, N, N, N, weight_std=1)

    def forward(self, poses):
        return self.shared(self.shared(poses).outputs).activations


def test_a_layer_that_is_called_twice_gives_both_calls():
    model, x = Twice(), torch.randn(5, N, N)
    with routelens.capture(model) as trace:
        model(x), model(x)
    first = model.shared(x)
    assert list(trace) == ["shared", "shared#2"]
    torch.testing.assert_close(trace["shared"].couplings, first.couplings)
    torch.testing.assert_close(trace["shared#2"].couplings, model.shared(first.outputs).couplings)
    table = routelens.intervene(model, x, kinds="uniform", layers="shared#2").set_index("intervention")
    with routelens.rerouted(model, links="uniform"):
        expected = (model.shared(first.outputs).activations - trace["shared#2"].activations).abs().amax(-1).mean()
    assert table.score_change["uniform"] == pytest.approx(expected.item(), abs=1e-6)


def test_rerouting_takes_effect_or_is_refused():
    with (
        pytest.raises(routelens.InputError, match="no routelens capsule layer"),
        routelens.rerouted(styles.Plain(), links="uniform"),
    ):
        pass
    with pytest.raises(routelens.InputError, match="did you mean 'links'"), routelens.rerouted(Twice(), link="uniform"):
        pass


@pytest.mark.parametrize("part", ["", "layer2"])
def test_a_checkpoint_saved_while_rerouted_loads_as_saved(part, tmp_path):
    model, images = untrained("caps1", size=12).eval(), torch.rand(2, 1, 12, 12)
    with routelens.rerouted(model.get_submodule(part), router="sda", iters=2):
        routelens.save(model, tmp_path / "sda.pt")
        expected = model(images)
    loaded = routelens.load(tmp_path / "sda.pt")
    assert loaded.layer2.routing.router == "sda" and torch.equal(loaded(images), expected)
    assert not torch.equal(model(images), expected)


class Restless(styles.Plain):
    """It changes a weight in place, counts its calls, makes a buffer late, and draws from every generator."""

    def __init__(self):
        super().__init__()
        self.prior, self.calls = nn.Parameter(torch.randn(1, N, N)), 0

    def start(self, u):
        self.calls += 1
        self.drift = getattr(self, "drift", 0) + 1
        self.prior.data += 0.5 * torch.eye(N)
        noise = torch.randn(u.shape[:3]) + random.random() * torch.eye(N) + np.random.rand() * torch.eye(N)
        return self.prior * (self.calls + self.drift) + noise


def test_every_count_starts_alike_and_the_model_is_left_as_it_was():
    model, x = Restless(), torch.randn(3, N, N)
    weights, names = copy.deepcopy(model.state_dict()), set(vars(model))
    generators = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].copy()
    runs = captured(model, [x], "1..3")
    assert all(torch.equal(each.trace["layer"].links[0], runs[0].trace["layer"].links[0]) for each in runs)
    routelens.build_report(model, x, x)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert (model.calls, model.iters, model.training, set(vars(model))) == (0, 3, True, names)
    assert torch.equal(torch.get_rng_state(), generators[0]) and random.getstate() == generators[1]
    assert np.array_equal(np.random.get_state()[1], generators[2])
    assert not routelens.entropy(model, x, seed=1).equals(routelens.entropy(model, x))


def sums_made(model):
    """A list that gains, at each forward pass, its batch size times its iteration count."""
    made = []
    model.register_forward_hook(lambda module, inputs, output: made.append(len(inputs[0]) * module.iters))
    return made


def rerun_by_hand(model, x, counts):
    tables = []
    for model.iters in counts:
        tables.append(routelens.polarization(model, x))
    return pd.concat(tables, ignore_index=True)


def test_a_sweep_reuses_the_steps_of_one_run():
    model, x = styles.Plain(), torch.randn(1000, N, N)
    made = sums_made(model)
    table = routelens.polarization(model, x, "1..10")
    assert sum(made) < 1.02 * 1000 * 10
    pd.testing.assert_frame_equal(table, rerun_by_hand(model, x, range(1, 11)))


@pytest.mark.parametrize(
    "members",
    [
        {"normalise": lambda self, b: (b * (5 if len(self.seen) == self.iters - 1 else 1)).softmax(2)},
        {"update": lambda self, b, agreement: b + agreement / self.iters},
    ],
    ids=["a special last step", "a step that depends on the count"],
)
def test_steps_are_not_reused_where_they_differ_from_short_runs(members):
    model, x = changed(styles.Plain, **members)(), torch.randn(20, N, N)
    pd.testing.assert_frame_equal(routelens.polarization(model, x, "1..4"), rerun_by_hand(model, x, range(1, 5)))


def test_a_later_layer_is_rerun():
    model, x = nn.Sequential(styles.Plain(scale=1), styles.Plain(scale=1)), torch.randn(20, N, N)
    swept = routelens.entropy(model, x, "2,4").query("iterations == 2")
    model[0].iters = model[1].iters = 2
    pd.testing.assert_frame_equal(swept, routelens.entropy(model, x))


@pytest.mark.parametrize("holder", [Namespace, dict])
def test_a_count_in_an_options_object_is_found(holder):
    read = property(lambda self: (self.options if holder is dict else vars(self.options))["n_rounds"], lambda *_: None)
    model = changed(styles.Plain, iters=read)()
    model.options = holder(n_rounds=3)
    assert routelens.entropy(model, torch.randn(3, N, N), "2,7").iterations.tolist() == [2, 7]
    assert model.iters == 3


def test_a_count_that_cannot_be_set_still_gives_the_steps_seen(caplog):
    free, fixed = styles.Plain(), changed(styles.Plain, iters=property(lambda self: 3, lambda *_: None))()
    fixed.load_state_dict(free.state_dict())
    batch = torch.randn(9, N, N), torch.arange(9) % N
    results = routelens.analyze(fixed, batch, ["entropy", "evaluate"], "1..10")
    pd.testing.assert_frame_equal(results["entropy"].table, routelens.entropy(free, batch, "1..3"))
    pd.testing.assert_frame_equal(results["evaluate"].table, routelens.evaluate(free, batch))
    assert "step k of the model's own run of 3" in caplog.text


def test_each_layer_is_labelled_with_the_steps_that_it_made():
    table = routelens.entropy(nn.Sequential(styles.OnePass(), styles.Plain()), torch.randn(3, N, N), "1..3")
    assert sorted(zip(table.layer, table.iterations, strict=True)) == [("0", 1), ("1", 1), ("1", 2), ("1", 3)]


def test_a_first_step_that_is_a_plain_mean_counts():
    def route(self, u):
        b, v = self.start(u), styles.squash(u.mean(1))
        for _ in range(self.iters - 1):
            b = b + (u * v[:, None]).sum(-1)
            v = styles.squash((b.softmax(2)[..., None] * u).sum(1))
        return v

    plain, model, x = styles.Plain(), changed(styles.Plain, route=route)(), torch.randn(3, N, N)
    model.load_state_dict(plain.state_dict())
    for iters in (None, 1, "1..3"):
        pd.testing.assert_frame_equal(routelens.entropy(model, x, iters), routelens.entropy(plain, x, iters), atol=1e-6)


@pytest.mark.parametrize(
    "model",
    [
        untrained("caps1", size=12),
        untrained("caps1", "em", size=12),
        nn.Sequential(nn.Flatten(1, 2), styles.Plain(12, dim=12)),
    ],
)
def test_only_the_last_steps_of_a_long_run_are_held(model):
    [run] = captured(model, torch.rand(64, 1, 12, 12), 50, needs={"links"})
    for layer in run.trace.values():
        held = {links.untyped_storage().data_ptr(): links.untyped_storage().nbytes() for links in layer.links}
        assert layer.iterations == 50 and sum(held.values()) < 2.1 * layer.links[-1].nbytes


class Text(nn.Module):
    """Tokens are routed to as many capsules as there are tokens in the padded batch, and those to four classes."""

    def __init__(self):
        super().__init__()
        self.embedding, self.votes, self.classes = nn.Embedding(9, N), nn.Linear(N, 6 * N), styles.Plain(6, scale=1)

    def forward(self, input_ids, attention_mask=None):
        votes = self.votes(self.embedding(input_ids)).unflatten(-1, (6, N))
        votes = votes if attention_mask is None else votes * attention_mask[..., None, None]
        logits = votes.new_zeros(votes.shape[:3])
        for _ in range(3):
            poses = styles.squash((logits.softmax(2)[..., None] * votes).sum(1))
            logits = logits + (votes * poses[:, None]).sum(-1)
        return self.classes(poses).norm(dim=-1)


@pytest.fixture
def texts():
    """Four texts of three lengths, as one padded batch and as batches of one."""
    ids, lengths = torch.randint(9, (4, 6)), torch.tensor([6, 3, 4, 3])
    about = {"labels": torch.arange(4), "source": ["news", "code", "news", "code"]}
    padded = {"input_ids": ids, "attention_mask": (torch.arange(6) < lengths[:, None]).long(), **about}
    return padded, [
        {"input_ids": ids[[n], :length], **{k: v[n : n + 1] for k, v in about.items()}}
        for n, length in enumerate(lengths)
    ]


@pytest.mark.parametrize("name", ["entropy", "polarization", "measures", "mean-tree", "agreement"])
def test_padding_never_counts_and_lengths_may_differ(name, texts, tmp_path):
    model, (padded, unpadded) = Text(), texts
    saved = routelens.record(model, padded, tmp_path / "trace.npz", keys=["source"])
    expected, *others = (
        routelens.analyze(*given, name, by="source")[name].table
        for given in [(model, unpadded), (model, padded), (saved, None)]
    )
    assert set(expected.source) == {"code", "news"}
    for table in others:
        pd.testing.assert_frame_equal(table, expected, atol=1e-5)


def test_groups_of_tokens(texts):
    model, padded = Text(), {name: value for name, value in texts[0].items() if name != "source"}
    with routelens.capture(model) as trace:
        model(padded["input_ids"], padded["attention_mask"])
    entropies = torch.special.entr(trace["layer"].links[-1]).sum(-1) / math.log(6)
    for row in routelens.entropy(model, padded, by="input_ids").query("layer == 'layer'").itertuples():
        chosen = (padded["input_ids"] == row.input_ids) & (padded["attention_mask"] == 1)
        assert row.entropy == pytest.approx(entropies[chosen].mean().item(), abs=1e-5)


def test_interventions_and_checks_take_padded_dicts(texts):
    model, (padded, unpadded) = Text(), texts
    kinds = ["uniform", "frozen", "hardened"]
    tables = [
        routelens.intervene(model, each, unpadded, kinds=kinds, layers="classes", by="source")
        for each in (padded, unpadded)
    ]
    pd.testing.assert_frame_equal(*tables, atol=1e-5)
    assert len(routelens.check(model, {key: padded[key] for key in ("input_ids", "attention_mask")}).layers) == 2


def test_an_input_whose_links_are_all_zero_does_not_count():
    links = torch.randn(5, 7, 3).softmax(-1)
    masked = torch.cat([links, torch.zeros(5, 2, 3)], 1)
    for name in ("entropy", "polarization"):
        tables = (measured(name, routelens.LayerTrace([each, each])).table for each in (links, masked))
        pd.testing.assert_frame_equal(*tables)


def test_agreement_starts_from_the_routers_own_first_answer():
    batch = torch.rand(40, 1, 20, 20), torch.arange(40) % 10
    ours = untrained("capsnet-small", "em", size=20)
    theirs = routelens.adapt(styles.EM(N, 10), prepare=lambda x: x[:, 0, :N, :N], scores=lambda poses: poses[..., 0])
    for model in (ours, theirs):
        [first] = captured(model, batch, 1)
        assert routelens.agreement_by_image(model, batch).initial.tolist() == first.predictions.tolist()
        assert routelens.agreement(model, batch, 1).changed.item() == 0


class QuietAtFirst(nn.Module):
    """Its second layer gets nothing from an example whose first value is 0."""

    def __init__(self):
        super().__init__()
        self.parts, self.wholes = two_layers.Capsules(6, 4, 5, 4, 3), two_layers.Capsules(5, 4, 3, 4, 3)

    def forward(self, poses):
        return self.wholes(9 * self.parts(poses) * (poses[:, :1, :1] != 0)).norm(dim=-1)


def test_a_sweep_reruns_a_layer_whose_links_stand_still_on_the_first_examples():
    model, poses = QuietAtFirst(), 2 * torch.randn(40, 6, 4)
    poses[:8, 0, 0] = 0
    alone = pd.concat([routelens.entropy(model, poses, iters=count) for count in (2, 6)])
    swept = routelens.entropy(model, poses, iters=[2, 6])
    assert sorted(swept.entropy) == pytest.approx(sorted(alone.entropy))
