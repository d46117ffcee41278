"""Links against true parents: closed forms, and a scene model through every way in."""

import json
import math
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import refusal, run_cli
from torch import nn

import routelens
from routelens.analyses.recovery import adjusted_rand_index
from routelens.data.dataset import at_most

DATA = "scenes:levels=2,objects=2"
LINKS = [[0.8, 0.2, 0.0], [0.1, 0.3, 0.1], [0.5, 0.5, 0.0], [0.0, 0.1, 0.9], [0.3, 0.1, 0.0]]


class GivenLinks(nn.Module):
    """Routes with the links that it is given as its input."""

    def __init__(self):
        super().__init__()
        self.layer = routelens.DenseCapsules(5, 3, 3, 2)

    def forward(self, links):
        with routelens.rerouted(self, edit=lambda *_: links):
            return self.layer(links).activations


def of_links(parents, key="parents"):
    return routelens.analyze(GivenLinks(), {"links": torch.tensor([LINKS]), key: parents}, "recovery")["recovery"]


def test_a_worked_case():
    result = of_links(torch.tensor([[0, 0, 1, 2, -1]]))
    row = result.table.iloc[0]
    assert row.parent_accuracy == pytest.approx((1 + 0 + 0.5 + 1) / 4)
    assert row.confidence == pytest.approx((0.8 + 0.6 + 0.5 + 0.9) / 4)
    assert row.brier == pytest.approx((0.08 + 1.04 + 0.5 + 0.02) / 4)
    assert (row.ari, row.orphan_link, row.inputs) == pytest.approx((-0.2, 0.3, 4))
    bins = result.details["recovery_reliability"].dropna()
    assert dict(zip(bins.bin, bins.parent_accuracy, strict=True)) == {5: 0.5, 6: 0, 8: 1, 9: 1}


def test_the_rand_index_is_that_of_counting_pairs():
    found, parents = torch.randint(4, (30, 12)), torch.randint(-1, 3, (30, 12))
    for index, ours, true in zip(adjusted_rand_index(found, parents), found, parents, strict=True):
        pairs = combinations([(int(a), int(b)) for a, b in zip(ours, true, strict=True) if b >= 0], 2)
        (tn, fn), (fp, tp) = np.histogram2d(*np.array([np.equal(*pair) for pair in pairs], int).T, [[0, 1, 2]] * 2)[0]
        assert index == pytest.approx(2 * (tp * tn - fn * fp) / ((tp + fn) * (fn + tn) + (tp + fp) * (fp + tn)))
    assert adjusted_rand_index((parents + 1) % 3, parents).eq(1).all()
    assert math.isnan(adjusted_rand_index(torch.zeros(1, 3).long(), torch.tensor([[2, 2, -1]])))


@pytest.mark.parametrize(
    ("key", "parents", "message"),
    [
        ("parents", torch.zeros(1, 4), r"has shape \[1, 4\], but .* \[1, 5\] for layer 'layer'"),
        ("parents/layer", torch.zeros(1, 5, 3), r"has shape \[1, 5, 3\]"),
        ("parents/other", torch.zeros(1, 5), "no routed layer 'other'"),
        ("parents", torch.full((1, 5), 3), "names the output 3, but layer 'layer' has only 0..2"),
        ("parents", torch.full((1, 5), 0.5), "whole numbers"),
        ("labels", torch.zeros(1), "no true parents"),
    ],
)
def test_bad_parents_are_refused(key, parents, message):
    with pytest.raises(routelens.InputError, match=message):
        of_links(parents, key)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    path = tmp_path_factory.mktemp("scenes") / "ckpt.pt"
    settings = {"data": DATA, "arch": "scene-caps", "router": "leave-one-out", "validation": 0.002}
    routelens.train(path, steps=300, device="cpu", **settings)
    return path


def test_labels_alone_teach_the_true_tree_and_every_way_in_says_so(trained, tmp_path):
    model, data, rows = routelens.load(trained), routelens.load_data(DATA), at_most(np.arange(4000), 96)
    expected = routelens.recovery(model, routelens.Batches(data, rows=rows))
    assert expected.layer.tolist() == ["objects", "groups"] and (expected.parent_accuracy > 0.5).all()
    with routelens.rerouted(model, links="uniform"):
        control = routelens.recovery(model, routelens.Batches(data, rows=rows))
    np.testing.assert_allclose(control[["parent_accuracy", "brier"]], [[1 / 8, 7 / 8]] * 2, atol=1e-6)

    dicts = [{"x": data.stored[each], **{k: v[each] for k, v in data.parents.items()}} for each in np.split(rows, [7])]
    first, second = (routelens.analyze(model, each, "recovery")["recovery"] for each in dicts)
    found = [first.merge(second).table]
    assert run_cli("capture", "--model", trained, "--limit", 96, "--out", tmp_path) == 0
    for subject in ([trained, "--limit", 96], [tmp_path / "trace.npz"]):
        assert run_cli("recovery", "--model", *subject, "--iters", 3, "--out", tmp_path) == 0
        found.append(pd.read_csv(tmp_path / "recovery.csv").drop(columns=["model", "data"]))
    for table in found:
        pd.testing.assert_frame_equal(table, expected, atol=1e-4, check_dtype=False)


def test_every_analysis_works_on_scenes_of_any_size():
    task = routelens.Task(tuple("ABCDEFGH"), (16, 10), 1)
    batches = routelens.Batches(routelens.load_data("scenes:objects=6,clutter=2"), rows=range(8))
    model = routelens.build("scene-caps", task)
    names = ["agreement", "entropy", "evaluate", "intervene", "measures", "parse-tree", "mean-tree", "polarization"]
    assert all(len(each.table) for each in routelens.analyze(model, batches, [*names, "recovery"]).values())


def test_the_parse_tree_draws_the_found_and_the_true_grouping(trained, tmp_path, capsys):
    model, data = routelens.load(trained), routelens.load_data(DATA)
    row = int(data.labels.sum(1).argmax())
    tree = routelens.parse_tree(model, routelens.Batches(data, rows=[row]))
    with routelens.capture(model) as trace:
        model(data[row][0][None])
    panels = tree.scene.panels
    assert list(panels) == ["iteration 1", "iteration 2", "iteration 3", "true parse"]
    for level, (name, key) in enumerate([("objects", "parents"), ("groups", "parents/groups")]):
        np.testing.assert_allclose(panels["iteration 2"][level], trace[name].links[1][0], atol=1e-4)
        assert (panels["true parse"][level] @ np.arange(1, 9) - 1).tolist() == data.parents[key][row].tolist()
    true_names = {text.get_text() for text in routelens.plot_parse_trees([tree]).axes[-1].texts}
    assert true_names == {name for name, shown in zip(data.classes, data.labels[row], strict=True) if shown}
    assert "true parse" not in routelens.parse_tree(model, data[row][0]).scene.panels

    assert run_cli("parse-tree", "--model", trained, "--index", row, "--class", "C", "--out", tmp_path) == 0
    root = json.loads((tmp_path / "parse_tree.json").read_text())[0]["root"]
    assert (root["layer"], root["output"]) == ("objects", 2)
    assert "cannot be rotated" in refusal(capsys, "recovery", "--model", trained, "--rotate", 10, "--out", tmp_path)
