import numpy as np
import pandas as pd
import pytest
import torch
from helpers import captured, measured, untrained
from pytest import approx
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import routelens
from routelens import LayerTrace
from routelens.analyses.agreement import winners
from routelens.routing import ROUTERS

ANALYSES = [routelens.polarization, routelens.entropy, routelens.agreement, routelens.evaluate]


def batches(size=4, count=10, side=28):
    generator = torch.Generator().manual_seed(0)
    return DataLoader(
        TensorDataset(torch.rand(count, 1, side, side, generator=generator), torch.arange(count) % 10), size
    )


@pytest.mark.parametrize(
    ("arch", "size", "router"),
    [("capsnet-small", 28, "dynamic"), ("caps1", 16, "dynamic"), ("caps1", 16, "em"), ("caps2", 8, "attention")],
)
def test_a_sweep_equals_separate_runs(arch, size, router):
    model, images = untrained(arch, router, size), torch.rand(2, 1, size, size)
    for module in model.modules():
        module.momentum = 1.0
    model(images)  # gives batch norm real statistics, so that deep layers have votes worth routing
    swept = captured(model, [images], range(1, 11))
    assert [each.iterations for each in swept] == list(range(1, 11))
    for each in swept:
        separate = untrained(arch, router, size, iterations=each.iterations).eval()
        separate.load_state_dict(model.state_dict())
        with routelens.capture(separate) as trace, torch.no_grad():
            assert_close(each.output, separate(images))
        assert list(trace) == list(each.trace)
        for name in trace:
            assert_close(each.trace[name].couplings, trace[name].couplings)


@pytest.mark.parametrize(
    ("links", "entropy", "information"),
    [
        (torch.full((4, 1, 4), 0.25), 1, 0),
        (torch.eye(4)[[0, 0, 0, 0], None], 0, 0),
        (torch.eye(4)[:, None], 0, 1),
        (torch.eye(4)[None, :, None].expand(4, 4, 1, 4), 0, 0),  # each position wired to a parent of its own
        (torch.tensor([0.9, 0.9, 0, 0]).expand(4, 1, 4), 0.5, 0),  # rows that do not sum to 1
    ],
)
def test_entropy_and_information_in_closed_form(links, entropy, information):
    table = measured("entropy", *(LayerTrace([part]) for part in links.split(3))).table
    assert table.loc[0, ["entropy", "information"]].tolist() == approx([entropy, information], abs=1e-6)


def test_polarization_counts_as_numpy_does():
    previous, links = (5 * torch.randn(2, 200, 7, 5)).softmax(-1)
    pairs = zip(links.split(64), previous.split(64), strict=True)
    table = measured("polarization", *(LayerTrace([before, now.mT.contiguous().mT]) for now, before in pairs)).table
    assert table["count"].tolist() == np.histogram(links.numpy(), 50, (0, 1))[0].tolist()
    got = table.iloc[0]
    assert got["near_zero"] == approx((links < 0.01).double().mean().item())
    assert got["near_one"] == approx((links >= 0.99).double().mean().item())
    assert got["step"] == approx((links - previous).abs().amax(-1).mean().item(), rel=1e-5)


def test_saturating_is_told_from_settling():
    steps = {}
    for router in ("dynamic", "optim"):
        links = routelens.route(torch.tensor([[[[2.0], [1.0]]]]), router, 12).couplings
        steps[router] = measured("polarization", LayerTrace(list(links))).table.iloc[0]
    assert steps["dynamic"]["step"] < 1e-5 and steps["optim"]["step"] < 1e-5
    assert steps["dynamic"]["log_step"] == approx(2 * 0.8, abs=1e-3)  # the vote 2 times the output squash(2)
    assert steps["optim"]["log_step"] < 1e-5


def test_the_two_classifiers(tmp_path):
    assert winners(torch.tensor([[1.7, 1.3], [1.5, 1.5]])).tolist() == [0, -1]
    # Every label is 0. The votes are right in the first seven images, and the links in the first four and two more.
    initial, link = torch.tensor([0] * 7 + [1] * 3), torch.tensor([0] * 4 + [1] * 3 + [0, 0, 1])
    layer = LayerTrace([torch.eye(2)[link, None]], torch.eye(2)[link], torch.eye(2)[initial, :, None])
    routelens.save_trace({"layer": layer}, tmp_path / "trace.npz", torch.zeros(10, dtype=torch.long))
    row = routelens.agreement(routelens.load_trace(tmp_path / "trace.npz")).iloc[0]
    assert row[["both", "initial_only", "link_only", "neither"]].tolist() == approx([0.4, 0.3, 0.2, 0.1])


def test_the_initial_classifier_is_capsnet_with_one_iteration(checkpoint):
    model, data = routelens.load(checkpoint), routelens.Batches(routelens.load_data("sample"))
    shares = routelens.agreement(model, data).iloc[0]
    one, three = routelens.evaluate(model, data, [1, 3]).accuracy
    assert shares.both + shares.initial_only == approx(one)
    assert one + shares.corrected - shares.spoiled == approx(three)


@pytest.mark.parametrize("router", [*ROUTERS, "uniform"])
@pytest.mark.parametrize("analysis", ANALYSES)
def test_every_router_gives_the_same_table_at_any_batch_size(analysis, router):
    model = untrained("face-caps1", router, 20).double()
    whole, parts = (analysis(model, iter(batches(size, side=20)), [2, 3]) for size in (10, 3))
    assert set(whole.iterations) == {2, 3} and not whole.isna().any(axis=None)
    pd.testing.assert_frame_equal(whole, parts, atol=1e-6)
    assert model.training and model.classes.routing.iterations == 3


def test_uniform_links_sum_to_the_number_of_layers():
    table = routelens.entropy(untrained("face-caps1", "uniform"), batches())
    assert table.entropy_sum.tolist() == approx([5] * 5)


@pytest.mark.parametrize(
    ("analysis", "data", "message"),
    [
        (routelens.entropy, [], "no examples"),
        (routelens.agreement, [torch.rand(2, 1, 28, 28)], "needs labels"),
        (routelens.evaluate, [(torch.rand(1, 1, 28, 28), torch.tensor([10]))], "label 10"),
        (routelens.polarization, [torch.full((1, 1, 28, 28), torch.nan)], "not finite"),
    ],
)
def test_bad_batches(analysis, data, message):
    with pytest.raises(routelens.InputError, match=message):
        analysis(untrained("capsnet-small"), data)
