"""Planted votes, the measures of links against true parents, and `score-routers`."""

import pandas as pd
import pytest
import torch
from torch.testing import assert_close

import routelens
from routelens import InputError, PlantedTask, Routing, score_routers
from routelens.cli import main
from routelens.routing import ROUTERS
from routelens.routing.parent_scores import brier, confidence, mean_scores, parent_accuracy
from routelens.routing.planted import TASKS

PLUGIN = """
import torch, routelens

@routelens.register_router("gated")
class Gated(routelens.Router):
    def build(self, inputs, input_dim, outputs, dim):
        self.gate = torch.nn.Linear(input_dim, outputs)

    def score(self, children, parents, logits):
        return self.gate(children.poses)
"""


def test_the_measures_by_hand():
    links = torch.tensor([[0.1, 0.3, 0.1], [0.4, 0.4, 0.2], [0.0, 0.0, 0.0], [1.0, 0.0, 0.0], [1.0, 0.0, 0.0]])
    parents = torch.tensor([1, 0, 2, 1, -1])
    assert_close(parent_accuracy(links, parents)[:4], torch.tensor([1, 1 / 2, 1 / 3, 0]))
    assert_close(confidence(links)[:4], torch.tensor([0.6, 0.4, 1 / 3, 1]))
    assert_close(brier(links, parents)[:4], torch.tensor([0.24, 0.56, 2 / 3, 2]))
    assert mean_scores(links, parents)["parent_accuracy"] == pytest.approx(11 / 24)


@pytest.mark.parametrize("name", TASKS)
def test_the_reference_is_the_true_posterior(name):
    """Then it is calibrated, and making it sharper or softer can only raise its Brier score."""
    planted = TASKS[name].draw(600)
    scores = mean_scores(planted.reference, planted.parents)
    assert scores["confidence"] == pytest.approx(scores["parent_accuracy"], abs=0.006)
    assert all(mean_scores(planted.reference**power, planted.parents)["brier"] > scores["brier"] for power in (0.4, 4))


def test_each_kind_of_vote_has_its_own_best_router():
    names = ["dynamic", "sda", "leave-one-out"]
    table = score_routers(names, tasks=["short-wrong-votes", "direction-only", "gaussian"], iters=10)
    briers = table.pivot_table("brier", "task", "router", sort=False)
    assert list(briers[names].idxmin(axis=1)) == names
    assert (briers.idxmin(axis=1) == "true poses").all()


def test_a_row_is_what_route_gives_at_that_count():
    before = torch.get_rng_state()
    table = score_routers([Routing("em", options={"variance_eps": 0.5}), "uniform"], tasks="noisy", iters="2,5", seed=3)
    assert torch.equal(torch.get_rng_state(), before)
    planted = TASKS["noisy"].draw(85, seed=3)
    expected = mean_scores(routelens.route(planted.votes, "em", 2, variance_eps=0.5).links[-1], planted.parents)
    assert table.iloc[0].to_dict() == {
        "router": "em (variance_eps=0.5)", "task": "noisy", "iterations": 2, **expected, "untrained": False
    }  # fmt: skip
    assert table[table.router == "uniform"].parent_accuracy.tolist() == pytest.approx([1 / 6] * 2)


def test_the_command_scores_every_router_and_a_plugin(tmp_path, capsys):
    (tmp_path / "gated.py").write_text(PLUGIN)
    expected = {*ROUTERS, "gated", "uniform", "true poses"}
    arguments = ["--plugin", tmp_path / "gated.py", "--task", "clutter", "--iters", "1,3", "--out", tmp_path]
    try:
        with pytest.raises(SystemExit, match="0"):
            main(["score-routers", *map(str, arguments)])
    finally:
        ROUTERS.pop("gated", None)
    table = pd.read_csv(tmp_path / "router_scores.csv")
    assert set(table.router) == expected and set(table[table.untrained].router) == {"gated", "self-routing"}
    printed = capsys.readouterr().out
    assert "gated (untrained)" in printed and "leave-one-out has the best (lowest) Brier score on: clutter" in printed
    assert (tmp_path / "router_scores.png").exists()


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: score_routers("sad"), "did you mean 'sda'"),
        (lambda: score_routers(tasks="gausian"), "did you mean 'gaussian'"),
        (lambda: score_routers([ROUTERS["em"]]), "registered name"),
        (lambda: score_routers(tasks=[]), "no task"),
        (lambda: PlantedTask(outputs=2), "only 2"),
        (lambda: PlantedTask(noise=0), "noise must be above 0"),
    ],
)
def test_bad_input_is_named(call, words):
    with pytest.raises(InputError, match=words):
        call()


@pytest.mark.parametrize(
    ("score", "words"),
    [
        (lambda votes: votes, r"must give logits .* of shape \[85, 24, 6\], not \[85, 24, 6, 4\]"),
        (lambda votes: votes @ votes, "the router mine failed at .*test_scoring.py"),
    ],
)
def test_a_routers_mistake_gets_one_line(score, words, monkeypatch):
    monkeypatch.setitem(routelens.routing.ROUTERS, "mine", None)
    del routelens.routing.ROUTERS["mine"]

    @routelens.register_router("mine")
    class Mine(routelens.Router):
        def score(self, children, parents, logits):
            return score(children.votes.tensor)

    with pytest.raises(routelens.InputError, match=words):
        routelens.score_routers("mine", tasks="gaussian", iters=2)
