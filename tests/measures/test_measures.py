import math

import pandas as pd
import pytest
import torch
from helpers import refusal, run_cli, untrained
from torch import nn

import routelens
from routelens import LayerTrace, mean_tree, measures, steady_state_residual


def measured(*links, activations=None, **thresholds):
    return routelens.analyze({"layer": LayerTrace(list(links), activations)}, None, "measures", **thresholds)[
        "measures"
    ]


@pytest.mark.parametrize(
    ("links", "t_score", "dyr"),
    [(torch.full((4, 4), 0.25), 0, 0), (torch.eye(4)[[0, 0, 0, 0]], 1, 0), (torch.eye(4), 1, 1)],
    ids=["uniform", "always parent 0", "image n picks parent n"],
)
def test_worked_cases(links, t_score, dyr):
    row = measured(links[:, None]).table.iloc[0]
    assert [row.t_score, row.dyr, row.dys] == pytest.approx([t_score, dyr, 4 * dyr], abs=1e-6)
    assert pd.isna([row.d_score, row.dead, row.residual]).all()  # no activations, and one iteration


def test_active_and_dead_capsules():
    # Capsule 0 is on for half of the images, 1 is always faint, 2 is dead, and 3 has a dead mean but one response.
    activations = torch.zeros(100, 4)
    activations[:50, 0], activations[:, 1], activations[:, 2], activations[0, 3] = 1, 0.05, 0.005, 0.5
    links = torch.full((100, 1, 4), 0.25)
    result = measured(links, activations=activations)
    row = result.table.iloc[0]
    assert [row.d_score, row.active, row.active_rate, row.dead, row.dead_rate] == pytest.approx(
        [0.5, 0.51, 0.1275, 1, 0.25]
    )
    assert row.activation_sum == pytest.approx(0.56)
    assert result.details["measures_capsules"].dead.tolist() == [False, False, True, False]
    assert measured(links, activations=activations, dead=0.06).table.dead.item() == 3


def test_links_into_dead_capsules_are_not_dynamics():
    links = torch.tensor([[[0.5, 0.5, 0.0]], [[0.5, 0.0, 0.5]]])
    only_first_lives = torch.tensor([[0.9, 0.0, 0.0]] * 2)
    assert measured(links, activations=only_first_lives).table.dyr.item() == pytest.approx(0, abs=1e-6)
    assert measured(links).table.dyr.item() == pytest.approx((0.5 / 3) / math.sqrt(2 / 9))


def test_fixed_wiring_that_differs_by_position_is_not_dynamic():
    links = torch.eye(2)[None, :, None].expand(5, 2, 1, 2)
    assert measured(links).table.dyr.item() == 0


def test_residual_is_the_steady_state_condition_of_the_votes():
    votes = torch.randn(3, 7, 5, 4, dtype=torch.float64)
    residual = steady_state_residual(routelens.route(votes, "dynamic", 4).couplings)
    for step in range(3):
        so_far = routelens.route(votes, "dynamic", step + 1)
        links, gain = so_far.couplings[-1], torch.einsum("bijd,bjd->bij", votes, so_far.outputs).exp()
        torch.testing.assert_close(residual[step], links * (gain / (links * gain).sum(-1, keepdim=True) - 1))


@pytest.mark.parametrize(
    ("votes", "iterations", "expected"),
    [((2.0, 1.0), 3, (0, 0, 0)), ((2.0, 1.0), 30, (0.5, 0.5, 0)), ((1.0, 1.0), 3, (0, 0, 1))],
    ids=["still moving", "one-hot", "tied"],
)
def test_kinds_of_steady_state(votes, iterations, expected):
    row = measured(*routelens.route(torch.tensor(votes).view(1, 1, 2, 1), "dynamic", iterations).links).table
    assert tuple(row.loc[0, ["steady_zero", "steady_one", "steady_tied"]]) == expected
    if not any(expected):
        assert row.residual.item() == pytest.approx(0.8833 - 0.6900, abs=1e-4)


def test_a_starved_layer_is_all_dead():
    layer = routelens.DenseCapsules(1, 1, 2, 1, routelens.Routing(iterations=1))
    nn.init.constant_(layer.weight, 0.1)
    row = measures(layer, torch.full((2, 1, 1), 0.5)).iloc[0]
    assert row.activation_mean == pytest.approx(6.2e-4, rel=0.01)
    assert row.dead == 2
    assert math.isnan(row.dyr)


@pytest.mark.parametrize("router", ["dynamic", "em", "group"])
def test_batches_agree_with_all_the_links_at_once(router):
    model, images = untrained("caps1", router, size=12).eval(), torch.rand(7, 1, 12, 12)
    with routelens.capture(model) as trace, torch.no_grad():
        model(images)
    table, tree = measures(model, images.split(3)).set_index("layer"), mean_tree(model, images.split(2))
    for name, layer in trace.items():
        links = layer.links[-1].double() / layer.links[-1].sum(-1, keepdim=True)
        entropy = torch.special.entr(links).sum(-1).mean() / math.log(links.shape[-1])
        assert table.t_score[name] == pytest.approx(1 - entropy.item(), abs=1e-5)
        assert table.d_score[name] == pytest.approx(layer.activations.std(0, correction=0).max().item(), abs=1e-5)
        for column, values in {"mean": links.mean(0), "std": links.std(0, correction=0)}.items():
            expected = values.flatten(0, -3).mean(0).flatten().numpy()
            assert tree[column][tree.layer == name].to_numpy() == pytest.approx(expected, abs=1e-5)


def test_command(checkpoint, tmp_path, capsys):
    arguments = ("measures", "--model", checkpoint, "--limit", 20, "--out", tmp_path)
    assert run_cli(*arguments, "--iters", "1,3", "--dead", 2, "--per-link") == 0
    assert "10 are dead" in capsys.readouterr().out
    table, links = (pd.read_csv(tmp_path / f"{name}.csv") for name in ("measures", "measures_links"))
    assert table.t_score[0] == pytest.approx(0, abs=1e-6)
    assert links[links.iterations == 3].residual.mean() == pytest.approx(table.residual[1])
    assert len(links) == 2 * 288 * 10
    assert (tmp_path / "measures.pdf").read_bytes().startswith(b"%PDF")
    assert "--dead" in refusal(capsys, *arguments, "--dead", -1)
