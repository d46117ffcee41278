"""Slips that would otherwise give a wrong number in silence, or an error that explains nothing."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from foreign import styles
from foreign.styles import N, changed
from helpers import untrained
from torch import nn

import routelens
from routelens.report.build import report_on


def warnings(caplog, text):
    return sum(text in message for message in caplog.messages)


def uniform_change(weigh):
    model = routelens.adapt(changed(styles.Marked, weigh=weigh)(), scores=lambda poses: poses.norm(dim=-1))
    return routelens.intervene(model, torch.randn(3, N, N), kinds="uniform").score_change[1]


@pytest.mark.parametrize("marked", [lambda c: c, lambda c: c.mT.mT])
def test_a_mark_whose_result_is_dropped_cannot_be_edited(marked):
    def weigh(self, r, a):
        routelens.mark(marked(r), name="caps")
        return r * a

    with pytest.raises(routelens.InputError, match="replaced links of 'caps' were never used"):
        uniform_change(weigh)


def test_marked_links_may_leave_through_numpy():
    assert uniform_change(lambda self, r, a: torch.from_numpy(routelens.mark(r, name="caps").numpy()) * a) > 0


class Lengths(styles.Plain):
    def forward(self, x):
        return super().forward(x).norm(dim=-1)


class Remembers(Lengths):
    """It keeps its logits where routelens cannot put them back."""

    def __init__(self):
        super().__init__()
        self.memory = SimpleNamespace(logits=0)

    def start(self, u):
        return super().start(u) + self.memory.logits

    def update(self, b, agreement):
        self.memory.logits = (b + agreement).detach()[:1]
        return b + agreement


@pytest.mark.parametrize(("style", "count"), [(Lengths, 0), (Remembers, 1)])
def test_a_failed_control_points_to_check(caplog, style, count):
    batches = [torch.randn(3, N, N)] * 2
    routelens.intervene(style(), batches, kinds="uniform")
    assert warnings(caplog, "identity control failed") == warnings(caplog, "routelens check") == count
    assert sum("identity control failed" in note for note in report_on(style(), batches, iters=2).notes) == count


@pytest.mark.parametrize("analysis", ["entropy", "polarization", "intervene"])
@pytest.mark.parametrize(("axis", "count"), [(0, 1), (1, 1), (2, 0)])
def test_links_normalised_over_the_wrong_axis_point_to_check(caplog, analysis, axis, count):
    model = changed(Lengths, normalise=lambda self, b: b.softmax(axis))()
    getattr(routelens, analysis)(model, [torch.randn(3, N, N)] * 2)
    assert warnings(caplog, "routelens check") == count


def test_bytes_become_floats_however_they_come(caplog):
    model, batches = styles.Classifier(), routelens.Batches(routelens.load_data("sample"), rows=np.arange(6))
    [(pixels, labels)] = batches
    expected = routelens.entropy(model, [pixels / 255])
    for given in (batches, list(batches), pixels, pixels.numpy(), (pixels, labels)):
        for each in (model, routelens.adapt(model, prepare=lambda x: x.float())):
            assert routelens.entropy(each, given).equals(expected)
    assert routelens.check(model, pixels) == []
    assert not warnings(caplog, "255")
    routelens.entropy(routelens.adapt(model, prepare=lambda x: x.float() / 255), batches, iters="1..2")
    assert warnings(caplog, "divide by 255") == 1


@pytest.mark.parametrize("analysis", [routelens.intervene, report_on, lambda model, x, _: routelens.entropy(model, x)])
@pytest.mark.parametrize(("scale", "shift"), [(255, 0), (2, -1)])
def test_our_networks_refuse_images_on_another_scale(analysis, scale, shift):
    model, batches = untrained("capsnet-small", size=18), [scale * torch.rand(2, 1, 18, 18) + shift] * 2
    with pytest.raises(routelens.InputError, match=r"far outside 0\.\.1"):
        analysis(model, batches, batches)


class TwoLayers(nn.Module):
    def __init__(self, *normalisers):
        super().__init__()
        self.normalisers, self.weights = normalisers, nn.ParameterList(list(torch.randn(2, 4, 4, 3, 3)))

    def forward(self, poses):
        for weight, normalised in zip(self.weights, self.normalisers, strict=True):
            votes = torch.einsum("ijdk,bik->bijd", weight, poses)
            logits = torch.zeros(votes.shape[:3])
            for _ in range(3):
                poses = styles.squash((normalised(logits).unsqueeze(-1) * votes).sum(1))
                logits = logits + (votes * poses.unsqueeze(1)).sum(-1)
        return poses


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("other", "missed"), [(torch.cos, 1), (torch.sigmoid, 0), (lambda logits: logits.softmax(-1), 0)]
)
def test_a_loop_whose_links_are_not_recognised_does_not_go_unseen(order, other, missed, caplog):
    model = TwoLayers(*[lambda logits: logits.softmax(-1), other][::order])
    assert len(routelens.entropy(model, torch.randn(2, 4, 3))) == 2 - missed
    assert warnings(caplog, "squashed in a loop") == missed


class StartsWithMean(Lengths):
    def route(self, u):
        b, v = self.start(u), styles.squash(u.mean(1))
        for _ in range(self.iters - 1):
            b = b + (u * v[:, None]).sum(-1)
            v = styles.squash((b.softmax(2)[..., None] * u).sum(1))
        return v


def test_a_count_that_the_loop_does_not_follow():
    model = changed(Lengths, iters=property(lambda self: max(self.rounds, 2), lambda self, value: None))()
    model.rounds = 3
    with pytest.raises(routelens.InputError, match=r"count of 1, layer 'layer' should show 1 .* but it showed 2"):
        routelens.entropy(model, torch.randn(3, N, N), iters=1)


def test_layer_names_do_not_need_an_argument_called_self():
    class Terse(nn.Module):
        def forward(s, u):
            return styles.squash((u.sum(-1).softmax(2)[..., None] * u).sum(1))

    model = nn.Sequential()
    model.add_module("digits", Terse())
    assert routelens.entropy(model, torch.randn(3, N, N, N)).layer.tolist() == ["digits"]


def test_a_reconstruction_is_not_taken_for_scores():
    model = changed(styles.Classifier, forward=lambda self, x: (styles.Classifier.forward(self, x), x.flatten(1)))()
    with pytest.raises(routelens.InputError, match=r"\[2, 784\].*reconstruction"):
        routelens.evaluate(routelens.adapt(model, scores=1), (torch.rand(2, 1, 28, 28), torch.arange(2)))


@pytest.mark.parametrize("analysis", ["entropy", "evaluate", "intervene", "check"])
@pytest.mark.parametrize(
    ("model", "batches", "message"),
    [
        (Lengths, lambda x: [x], r"not a class: write Lengths\("),
        (Lengths(), lambda x: [{"x": x, "label": x[:, 0, 0]}], "the key 'label', but the model takes only: x"),
        (Lengths(), lambda x: {"names": ["a", "b"]}, "a row for each example"),
        (Lengths(), lambda x: [(x, torch.arange(3))], "labels of 2 examples"),
        (Lengths(), lambda x: [(x, ["a", "b"])], "as tensors"),
        (Lengths(), lambda x: 3, "give batches of examples"),
    ],
)
def test_what_is_no_model_or_no_batches_is_explained(analysis, model, batches, message):
    with pytest.raises(routelens.InputError, match=message):
        getattr(routelens, analysis)(model, batches(torch.randn(2, N, N)))


@pytest.mark.parametrize("ours", [True, False])
def test_a_copy_made_inside_a_block_is_neither_watched_nor_edited(ours):
    model = untrained("capsnet-small") if ours else nn.Sequential(nn.Flatten(1, 2), styles.Plain(28, dim=28))
    x = torch.rand(2, 1, 28, 28)
    expected = model(x).detach()
    with torch.no_grad(), routelens.capture(model) as trace, routelens.editing(model, lambda *step: 0.5 * step[2]):
        model(x)
        twin = copy.deepcopy(model)
    before = dict(trace)
    torch.testing.assert_close(twin(x), expected)
    assert all(trace[name] is layer for name, layer in before.items())
    assert routelens.entropy(twin, x).equals(routelens.entropy(model, x))
