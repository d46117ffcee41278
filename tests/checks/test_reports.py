"""Faults that users of public capsule code reported. The expected numbers are worked out by hand."""

import math

import pytest
import torch
from foreign import styles
from foreign.styles import changed
from helpers import sentence
from torch import nn
from torch.nn import functional as F

import routelens

A = torch.tensor([2.0, 1.0]).view(1, 1, 2, 1)  # one input, with scalar votes for two outputs
ON_A = [0.5, 0.6900, 0.8833]  # its link to output 0 at each step


class OnVotes(styles.Plain):
    def forward(self, votes):
        return self.route(votes)


def couplings(model, *inputs):
    with routelens.capture(model) as trace:
        model(*inputs)
    return trace["layer"].couplings


def only_finding(model, *inputs):
    [finding] = routelens.check(model, *inputs)
    return finding


def test_softmax_over_children():
    """gram-ai/capsule-networks, issue 10"""
    votes, faulty = torch.randn(1, 3, 2, 4), changed(OnVotes, normalise=lambda self, b: b.softmax(1))()
    assert couplings(OnVotes(), votes)[0].unique().tolist() == [0.5]
    assert couplings(faulty, votes)[0].unique().tolist() == pytest.approx([1 / 3])
    assert routelens.check(OnVotes(), votes) == []
    finding = only_finding(faulty, votes)
    assert (finding.kind, finding.layer) == ("softmax-axis", "layer")
    assert "over the inputs, axis 1" in finding.message and "sum to 0.6667" in finding.message
    assert "b.softmax(1)" in finding.code and finding.source.removeprefix("tests/checks/").startswith(
        "test_reports.py:"
    )


@pytest.mark.filterwarnings("ignore:Implicit dimension")
def test_softmax_without_dim():
    """higgsfield/Capsule-Network-Tutorial, issue 7"""
    votes = torch.randn(2, 3, 2, 4)
    four_axes = changed(OnVotes, normalise=lambda self, b: F.softmax(b[..., None])[..., 0])()
    two_axes = changed(OnVotes, normalise=lambda self, b: F.softmax(b.view(-1, 2)).view_as(b))()
    assert "axis 1 of [2, 3, 2, 1] (no dim was given)" in only_finding(four_axes, votes).message
    assert routelens.check(two_axes, votes) == []


def test_agreement_pooled_over_the_batch():
    """naturomics/CapsNet-Tensorflow, issue 27"""
    both, pooled = torch.cat([A, A.flip(2)]), changed(OnVotes, update=lambda self, b, a: b + a.mean(0))()
    for model, votes, expected in [(OnVotes(), A, 0.8833), (OnVotes(), both, 0.8833), (pooled, both, 0.5)]:
        assert couplings(model, votes)[-1, 0, 0, 0] == pytest.approx(expected, abs=1e-4)
    assert routelens.check(OnVotes(), both) == []
    for votes in (A, both):
        finding = only_finding(pooled, votes)
        assert finding.kind == "batch-leak" and "a.mean(0)" in finding.code


class Remembering(OnVotes):
    logits = 0.0

    def start(self, u):
        return torch.zeros(u.shape[:3]) + self.logits

    def normalise(self, b):
        self.logits = b.detach()
        return b.softmax(2)


def test_logits_that_survive_a_call():
    """XifengGuo/CapsNet-Keras, issue 1"""
    sound, faulty = OnVotes(), Remembering()
    assert couplings(sound, A)[:, 0, 0, 0].tolist() == pytest.approx(ON_A, abs=1e-4)
    assert torch.equal(couplings(sound, A), couplings(sound, A))
    finding = only_finding(faulty, A)
    assert finding.kind == "carried-state" and "where it was 0.8833" in finding.message and "logits" in finding.message
    assert couplings(faulty, A)[:, 0, 0, 0].tolist() == pytest.approx(ON_A, abs=1e-4)  # the check left none behind


def test_logits_that_survive_a_call_with_their_last_update():
    def update(self, b, agreement):
        self.logits = (b + agreement).detach()
        return b + agreement

    model = changed(Remembering, normalise=OnVotes.normalise, update=update)()
    assert "0.9988 where it was 0.8833" in only_finding(model, A).message


def test_a_learned_prior_is_no_fault():
    """adambielski/CapsNet-pytorch, issue 8"""
    model, votes = changed(styles.Prior, forward=OnVotes.forward)(1, 2, 1), torch.cat([A, A.flip(2)])
    model.prior.data = torch.tensor([[math.log(3), 0.0]])
    torch.testing.assert_close(couplings(model, votes)[0], torch.tensor([0.75, 0.25]).expand(2, 1, 2))
    findings = routelens.check(model, votes)
    assert findings == [] and "learned prior" in findings.notes[0]


def test_squash_over_an_axis_of_size_one():
    """jindongwang/Pytorch-CapsuleNet, issue 21"""
    votes = torch.tensor([6.0, 8.0]).expand(1, 1, 2, 2)  # halved by the links, each sum is (3, 4)
    faulty = changed(OnVotes, squash=lambda self, s: styles.squash(s[..., None])[..., 0])()
    with routelens.capture(sound := OnVotes()) as trace:
        sound(votes)
    assert trace["layer"].activations.flatten().tolist() == pytest.approx([25 / 26] * 2)
    assert routelens.check(sound, votes) == []
    finding = only_finding(faulty, votes)
    assert finding.kind == "squash-axis" and "size 1" in finding.message and "length 1.302" in finding.message


def naive_squash(self, s, epsilon=0.0):
    squared = (s * s).sum(-1, keepdim=True)
    return squared / (1 + squared) * s / (squared.sqrt() + epsilon)


def test_a_zero_capsule():
    """jindongwang/Pytorch-CapsuleNet, issue 13"""
    zero = torch.zeros(1, 1, 2, 3, requires_grad=True)
    outputs = routelens.route(zero).outputs
    assert not outputs.any() and torch.autograd.grad(outputs.sum(), zero)[0].isfinite().all()
    assert routelens.check(OnVotes(), zero) == []
    faulty = changed(styles.Plain, squash=naive_squash)
    finding = only_finding(nn.Sequential(styles.Plain(), faulty(), faulty()), torch.zeros(2, 4, 4))
    assert (finding.kind, finding.layer) == ("nan-at-zero", "1") and "In step 1, `div`" in finding.message
    in_gradient_only = changed(OnVotes, squash=lambda self, s: naive_squash(self, s, 1e-8))()
    assert "gradient of `sqrt`" in only_finding(in_gradient_only, zero).message


class Thin(styles.Plain):
    def forward(self, x):
        return self.route(x[:, :1, None] * self.weight[..., 0])


def test_lengths_that_vanish():
    """XifengGuo/CapsNet-Keras, issue 43"""
    model, x = nn.Sequential(*(Thin(1, 2, 1, iters=1) for _ in range(3))), torch.full((1, 1, 1), 0.5)
    for weight in model.parameters():
        nn.init.constant_(weight, 0.1)
    dead = [finding for finding in routelens.check(model, x) if finding.kind == "dead-capsules"]
    assert [finding.layer for finding in dead] == ["0", "1", "2"]
    for finding in dead:
        assert "All 2 capsules are dead" in finding.message and "vanishing" in finding.message
        assert "0.00062, 9.8e-10, 2.4e-21" in finding.message


class EMOnVotes(styles.EM):
    floor = 1e-8

    def forward(self, votes):
        self.batch = len(votes)
        return self.route(votes, 1.0)


def test_em_with_identical_votes():
    """www0wwwjs1/Matrix-Capsules-EM-Tensorflow, issue 10"""
    votes = torch.ones(1, 4, 2, 16)
    assert routelens.route(votes, "em", variance_eps=1e-8).couplings.unique().tolist() == [0.5]
    assert couplings(EMOnVotes(), votes)[1:].unique().tolist() == [0.5]
    assert routelens.check(EMOnVotes(), votes) == []
    exponentiating = changed(EMOnVotes, normalise=styles.Marked.normalise, weigh=styles.Marked.weigh)(iters=2)
    finding = only_finding(exponentiating, votes)
    assert "In step 2, exp overflows: its input reaches 132.7" in finding.message and "b.exp()" in finding.code


def test_one_iteration():
    """naturomics/CapsNet-Tensorflow, issue 37"""
    model = OnVotes(iters=1)
    assert couplings(model, A).tolist() == [[[[0.5, 0.5]]]]
    assert routelens.entropy(model, [A]).entropy.tolist() == pytest.approx([1.0])
    assert "no routing took place" in sentence("polarization", routelens.polarization(model, [A]))
    finding = only_finding(model, A)
    assert finding.kind == "no-routing" and "one iteration" in finding.message


def test_links_repeated_over_the_pose():
    """gram-ai/capsule-networks, issue 23"""
    votes, repeated = torch.randn(1, 3, 2, 4), changed(styles.Repeated, forward=OnVotes.forward)()
    assert couplings(repeated, votes).shape == (3, 1, 3, 2)
    tables = [routelens.polarization(model, [votes])["count"] for model in (repeated, OnVotes())]
    assert tables[0].sum() == 6 and tables[0].equals(tables[1])
    entropies = [routelens.entropy(model, [votes]).entropy[0] for model in (repeated, OnVotes())]
    assert entropies[0] == pytest.approx(entropies[1])
