import io
import json

import pandas as pd
import pytest
import torch
from helpers import refusal, run_cli, untrained
from PIL import Image
from torch import nn

import routelens
from routelens.analyses.parse_tree import parse_tree
from routelens.routing import ROUTERS


def warmed(arch, router="dynamic", size=16, **options):
    """With batch norm statistics, so that the capsules do not vanish."""
    model = untrained(arch, router, size=size, classes=3, **options)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d | nn.BatchNorm3d):
            module.momentum = 1.0
    with torch.no_grad():
        model(torch.rand(4, 1, size, size))
    return model.eval()


def edges(node):
    for child in node["children"]:
        yield node, child
        if child["source"]:
            yield from edges(child["source"])


def test_children_are_the_argmax_of_the_links_and_lie_in_their_receptive_fields(checkpoint):
    model, image = routelens.load(checkpoint), torch.from_numpy(routelens.load_data("sample").images[0])
    with routelens.capture(model) as trace:
        winner = model(image[None]).argmax().item()
    links = trace["classes"].links[-1][0]
    tree = parse_tree(model, image, width=10)
    assert (tree.label, tree.root["output"]) == (model.task.classes[winner], winner)
    assert tree.root["chosen_by"] == pytest.approx((links.argmax(-1) == winner).sum().item(), abs=1)  # a near tie
    assert len(tree.table()) == 10
    assert tree.table().support.is_monotonic_decreasing
    for child in tree.root["children"]:
        assert child["alternatives"] == pytest.approx(links[child["input"]].tolist(), abs=1e-5)
        assert child["link"] == max(child["alternatives"])
        # Two 9x9 convolutions, the second with stride 2, give a 6x6 grid of 8 types that each see 17x17 pixels.
        row, column = divmod(child["input"] // 8, 6)
        x, y, width, height = child["region"]
        assert 2 * column <= x < x + width <= 2 * column + 17
        assert 2 * row <= y < y + height <= 2 * row + 17


def test_support_is_what_the_score_loses_without_the_link(checkpoint):
    model, image = routelens.load(checkpoint).double(), torch.rand(1, 28, 28, dtype=torch.float64)
    tree = parse_tree(model, image)
    child, label = tree.root["children"][0], tree.root["output"]

    def weakened(layer, step, links):
        links = links.clone()
        links[0, child["input"], label] *= 0.999 if step == 2 else 1
        return links

    with routelens.editing(model, weakened):
        loss = tree.score - model(image[None])[0, label].item()
    assert child["support"] == pytest.approx(1000 * loss, rel=0.01)


@pytest.mark.parametrize(
    ("arch", "router"),
    # Untrained, self-routing has uniform links, and so no tree.
    [
        *(("caps1", router) for router in ROUTERS if router != "self-routing"),
        ("caps2", "dynamic"),
        ("caps3", "dynamic"),
    ],
)
def test_a_child_comes_from_its_own_type_in_the_window_under_its_parent(arch, router):
    model = warmed(arch, router)
    tree = parse_tree(model, torch.rand(1, 16, 16), width=3)
    below = {"classes": ["layer2"], "layer2": ["layer1"], "layer1": [None]}
    if arch == "caps2":
        feeders = [[None], *([f"block{n}.second", f"block{n}.shortcut"] for n in (1, 2, 3))]
        below = {f"block{n + 1}.{part}": feeders[n] for n in range(3) for part in ("first", "shortcut")}
        below |= {f"block{n}.second": [f"block{n}.first"] for n in (1, 2, 3)} | {"classes": feeders[3]}
    assert tree.table().depth.max() >= 3
    assert tree.table().groupby("depth").size().max() <= 3
    for parent, child in edges(tree.root):
        source, layer = child["source"], model.get_submodule(parent["layer"])
        assert (source and source["layer"]) in below[parent["layer"]]
        if source:
            assert source["output"] == child["input"]
            for upper, lower in zip(parent["position"][-2:], source["position"][-2:], strict=True):
                assert 0 <= lower - (upper * layer.stride - layer.padding) < layer.kernel
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize(("arch", "options"), [("face-caps1", {}), ("resnet34-caps", {"stem": "two-layer"})])
def test_other_architectures_draw(arch, options):
    tree = parse_tree(warmed(arch, size=24, **options), torch.rand(1, 24, 24), width=2, title="$x_$ <b>")
    assert tree.table().width.between(1, 24).all()
    assert Image.open(io.BytesIO(tree._repr_png_())).width > 300


def test_uniform_links_make_no_tree():
    with torch.no_grad():
        tree = parse_tree(untrained("capsnet-small", "uniform"), torch.rand(1, 28, 28))
    assert tree.table().empty
    assert "no tree" in tree.summary
    assert tree._repr_png_().startswith(b"\x89PNG")


def test_two_images_side_by_side_derive_one_class(checkpoint, tmp_path):
    images = routelens.load_data("sample").images
    Image.fromarray(images[0, 0]).save(tmp_path / "a.png")
    Image.fromarray(images[1, 0]).resize((50, 60)).save(tmp_path / "b.png")
    files = ("--image", tmp_path / "a.png", "--image", tmp_path / "b.png", "--index", 0)
    assert run_cli("parse-tree", "--model", checkpoint, *files, "--limit", 8, "--out", tmp_path) == 0
    first, second, third = json.loads((tmp_path / "parse_tree.json").read_text())
    assert first["class"] == second["class"] != second["predicted"]
    assert first["score"] == pytest.approx(third["score"], abs=1e-5)  # the file holds image 0
    assert pd.read_csv(tmp_path / "mean_tree.csv").groupby("input")["mean"].sum().to_numpy() == pytest.approx(1)
    assert (tmp_path / "parse_tree.pdf").exists()


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [(("--image", "absent.png"), "cannot read"), (("--index", 600), "0..599"), (("--class", "Sandle"), "'Sandal'")],
)
def test_refusals(checkpoint, tmp_path, capsys, arguments, complaint):
    assert complaint in refusal(capsys, "parse-tree", "--model", checkpoint, "--out", tmp_path, *arguments)
