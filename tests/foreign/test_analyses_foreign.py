import math

import pandas as pd
import pytest
import torch
from foreign import styles
from foreign.styles import N, changed, truth
from helpers import captured
from scipy import stats
from torch import nn

import routelens


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def labelled(count=40):
    return [(torch.randn(count // 2, N, N), torch.randint(N, (count // 2,))) for _ in range(2)]


@pytest.mark.parametrize("style", [styles.Plain, styles.OutputsFirst, styles.Repeated])
@pytest.mark.parametrize("analysis", ["polarization", "entropy", "agreement", "evaluate", "measures"])
def test_tables_equal_those_of_our_own_layer_with_the_same_weights(style, analysis):
    model, ours, batches = style(), routelens.DenseCapsules(N, N, N, N), labelled()
    ours.weight.data = model.weight.data
    tables = [getattr(routelens, analysis)(each, batches, iters=[1, 2, 5]) for each in (model, ours)]
    pd.testing.assert_frame_equal(*tables, atol=1e-5)
    assert model.iters == 3 and model.training


@pytest.mark.parametrize("style", [styles.Experts, styles.SparseExperts, styles.TopFirstExperts, styles.Slots])
def test_gates_and_slots_give_entropy_and_polarization(style):
    model, x = style(), 3 * torch.randn(10, N, N)
    [run] = captured(model, [x])
    links, entropy = run.trace["layer"].links[-1], routelens.entropy(model, [x]).entropy[0]
    assert entropy == pytest.approx(stats.entropy(links, axis=-1).mean() / math.log(N), abs=1e-5)
    table = routelens.polarization(model, [x])
    assert table["count"].sum() == 10 * N * N
    assert table.above_half[0] == pytest.approx(float((links >= 0.5).double().mean()))


@pytest.mark.parametrize("style", styles.ITERATING)
def test_a_count_is_that_many_weighted_sums(style):
    model = style()
    made = []
    model.register_forward_hook(lambda *_: made.append({links.shape[:2] for links in truth(model).values()}))
    runs = captured(model, [torch.randn(3, N, N)], "1,2,4")
    assert all({(count, 3)} in made for count in (1, 2, 4))
    assert [{layer.iterations for layer in each.trace.values()} for each in runs] == [{1}, {2}, {4}]


class CountsUpdates(styles.Plain):
    """Its attribute has an odd name, and is one less than the number of sums."""

    def __init__(self):
        super().__init__()
        self.depth, self.rounds = 2, 7

    iters = property(lambda self: self.depth + 1, lambda self, value: None)


def test_the_iteration_attribute_can_be_named():
    model, batches = nn.Sequential(CountsUpdates()), labelled()
    with pytest.raises(routelens.InputError, match=r"iteration count of Sequential could not be set.*--iters-attr"):
        routelens.entropy(model, batches, iters=5)
    for name in ("depth", "0.depth"):
        assert routelens.entropy(routelens.adapt(model, iters_attr=name), batches, iters=5).iterations.item() == 5
        assert model[0].depth == 2
    for name, message in [("rounds", "does not set"), ("dept", "did you mean 'depth'")]:
        with pytest.raises(routelens.InputError, match=message):
            routelens.entropy(routelens.adapt(model, iters_attr=name), batches, iters=2)


def returning(wrap):
    return changed(styles.Plain, forward=lambda self, x: wrap(styles.Plain.forward(self, x)))()


@pytest.mark.parametrize(
    ("wrap", "scores"),
    [
        (lambda v: v[..., None], None),
        (lambda v: (torch.eye(N)[[0] * len(v)], v, v.flatten(1)), None),  # a mask, poses and a reconstruction
        (lambda v: {"poses": v, "lengths": v.norm(dim=-1)}, None),
        (lambda v: (v[..., 0], v), 1),
        (lambda v: {"other": v[..., 0], "poses": v}, "poses"),
        (lambda v: v.transpose(0, 1), lambda output: output.norm(dim=-1).T),
    ],
)
def test_class_scores(wrap, scores):
    model, x = returning(wrap), torch.randn(20, N, N)
    [each] = captured(routelens.adapt(model, scores=scores), [x])
    torch.testing.assert_close(each.scores, styles.Plain.forward(model, x).norm(dim=-1))


@pytest.mark.parametrize(
    ("analysis", "style", "message"),
    [
        ("evaluate", lambda: returning(lambda v: (v[..., 0], v)), "several parts.*--scores"),
        ("evaluate", styles.Concurrent, r"cannot find class scores .*\[20, 4, 4\]"),
        ("evaluate", lambda: routelens.adapt(styles.Plain(), scores=1), "has no part 1"),
        ("agreement", styles.Slots, "needs a vote from each input for each class"),
        ("agreement", lambda: nn.Sequential(styles.Plain(), nn.Flatten(), nn.Linear(N * N, 7)), "needs a class layer"),
    ],
)
def test_what_cannot_be_known_is_explained(analysis, style, message):
    with pytest.raises(routelens.InputError, match=message):
        getattr(routelens, analysis)(style(), labelled())


def test_input_preparation():
    model, pixels = styles.Plain(), torch.randint(256, (5, 1, N, N), dtype=torch.uint8)
    expected = routelens.entropy(model, [pixels[:, 0] / 255])
    for prepare in (lambda x: x[:, 0], lambda x: (x[:, 0],), lambda x: {"x": x[:, 0]}):
        assert routelens.entropy(routelens.adapt(model, prepare=prepare), [pixels]).equals(expected)
