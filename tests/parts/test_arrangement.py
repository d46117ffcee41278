"""The matched test of arrangement, on drawn objects and on models whose answers are known."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import refusal, run_cli, untrained
from parts.drawn import draw_objects
from scipy.stats import binomtest
from torch import nn

import routelens
from routelens.analyses.arrangement import Arrangement, arrangement_result
from routelens.analyses.compositionality import against_baselines
from routelens.capture.features import LayerFeatures, pooled
from routelens.capture.opening import adapter_for
from routelens.errors import InputError
from routelens.parts import baselines
from routelens.parts.photo import Recipe
from routelens.parts.statistics import share_with_interval
from routelens.parts.swap import Box
from routelens.parts.tiles import GREY, MARGIN, lay_out


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    draw_objects(root := tmp_path_factory.mktemp("arrangement"), 40)
    routelens.swap_parts_in_folder(root / "things", root / "boxes.csv", root / "swapped")
    return root


class RedAboveGreen(nn.Module):
    """Red, with green 32 rows beneath it, anywhere in the image. It sees no further sideways than across the object."""

    def forward(self, colours):
        red, green = nn.functional.max_pool2d(colours, (1, 48), 1).unbind(1)
        return (red[:, :-32] * green[:, 32:]).mean((1, 2))[:, None]


class Colours(nn.Module):
    def forward(self, images):
        return (images[:, :2] - 0.7).relu()


def seeing():
    return nn.Sequential(Colours(), RedAboveGreen())


@pytest.fixture(scope="module")
def found(root):
    return arrangement_result({"seeing": seeing()}, root / "swapped", root / "other")


def test_only_the_layer_that_relates_parts_passes_when_they_move(found):
    result, _ = found
    scores = result.table.set_index(["placement", "model", "layer"]).sort_index().paired_accuracy
    assert scores["moved", "seeing"].to_dict() == {"0": 0.5, "1": 1.0}
    assert scores["fixed", "template", "template"] == 1.0 and scores["moved", "template", "template"] < 0.7
    assert scores[:, "patches", "patches"].tolist() == [0.5, 0.5]
    assert set(result.table.query("best and model == 'seeing'").layer) == {"1"}
    assert "That is clearly above both baselines." in result.summary


def test_the_middle_of_several_equally_good_layers_is_the_best(root):
    model = nn.Sequential(*seeing(), nn.Tanh(), nn.Tanh())
    assert set(routelens.arrangement(model, root / "swapped", root / "other", limit=6).query("best").layer) >= {"2"}


def test_the_conclusion_depends_on_the_baselines(found):
    table = found[0].table.copy()
    table.loc[table.model == "template", "high"] = 0.95
    assert "not clearly above" in Arrangement(table).summary(table)


def test_the_direction_and_the_best_layer_come_from_other_people(root, tmp_path):
    manifest = pd.read_csv(root / "swapped/manifest.csv")
    manifest.assign(person=[f"owner {n // 4}" for n in range(40)]).to_csv(tmp_path / "manifest.csv", index=False)
    (tmp_path / "controls").symlink_to(root / "swapped/controls")
    result, stimuli = arrangement_result(Colours(), tmp_path, root / "other")
    assert set(stimuli.aside.person).isdisjoint(stimuli.scored.person)
    assert result.table.iloc[0][["images", "people"]].tolist() == [32, 8]


def test_the_other_images_may_not_be_the_objects(root):
    with pytest.raises(InputError, match="one of the objects"):
        routelens.arrangement(Colours(), root / "swapped", root / "things")


def test_the_batch_size_changes_nothing(root):
    tables = [
        routelens.arrangement(Colours(), root / "swapped", root / "other", limit=5, batch_size=n) for n in (3, 16)
    ]
    pd.testing.assert_frame_equal(*tables)


@pytest.mark.parametrize("seed", range(30))
def test_both_images_share_every_pixel_and_stay_inside_a_crop(seed):
    random = np.random.default_rng(seed)
    photo = random.integers(GREY, size=(*random.integers(60, 400, 2), 3), dtype=np.uint8)
    corners = random.integers(np.array(photo.shape[1::-1]) - 20, size=(random.integers(3, 9), 2))
    layout = lay_out(
        {part: Box(*corner, 20, 20) for part, corner in zip("abcdefgh", corners, strict=False)}, photo.shape
    )
    framed = np.minimum(layout.framed(photo), GREY - 1)
    pairs = layout.stimuli(framed, random)
    pixels = [np.sort(image, axis=None) for pair in pairs.values() for image in pair]
    assert all((each == pixels[0]).all() for each in pixels)
    for right, wrong in pairs.values():
        assert ((right != GREY) == (wrong != GREY)).all() and (right != wrong).any()
        assert (right[MARGIN:-MARGIN, MARGIN:-MARGIN] != GREY).sum() == 3 * len(layout.parts) * layout.tile**2
    shown = pairs["fixed"][0] != GREY
    shift = np.argwhere(pairs["moved"][0] != GREY)[0] - np.argwhere(shown)[0]
    assert layout.tile / 2 <= abs(shift).max() <= 32
    assert (pairs["fixed"][0][shown] == framed[shown]).all()


@pytest.mark.parametrize("place", [np.s_[:0, :0], np.s_[9:14, 3:20], np.s_[:2, 25:], np.s_[-1:, -1:], np.s_[:, :]])
def test_skipping_a_plain_border_changes_no_response(place):
    images = torch.full((3, 3, 20, 30), 90, dtype=torch.uint8)
    images[(1, slice(None), *place)].random_()
    expected = nn.functional.conv2d(images / 128 - 1, baselines._filters()).relu().mean((2, 3))
    torch.testing.assert_close(baselines.patches(images), expected)


def test_two_parts_of_one_kind_make_no_arrangement():
    boxes = {"left_eye": Box(0, 0, 9, 9), "right_eye": Box(30, 0, 9, 9), "nose": Box(0, 30, 9, 9)}
    with pytest.raises(InputError, match="different kinds"):
        lay_out(boxes, (99, 99), ["left_eye", "right_eye"])


def test_the_interval_is_wilsons_for_as_many_images_as_there_are_people():
    wins = (np.arange(400) < 300).astype(float)
    expected = pytest.approx((0.75, *binomtest(300, 400).proportion_ci(method="wilson")), abs=1e-3)
    assert share_with_interval(wins, np.arange(400)) == expected
    assert share_with_interval(wins.repeat(5), np.arange(400).repeat(5)) == expected
    assert share_with_interval(np.ones(50), np.arange(50) // 10)[1] < 0.6


@pytest.mark.parametrize(("shape", "axes"), [((2, 5, 3, 3), (2, 3)), ((2, 3, 3, 5), (1, 2)), ((2, 7, 5), (1,))])
def test_positions_are_pooled_wherever_they_lie(shape, axes):
    values = torch.rand(shape)
    torch.testing.assert_close(pooled((values, None)), values.mean(axes))


def test_the_default_layers_are_the_blocks():
    transformers = pytest.importorskip("transformers")
    sizes = {"embedding_size": 4, "hidden_sizes": [8, 8], "depths": [1, 2]}
    resnet = transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes))
    assert list(LayerFeatures(adapter_for(resnet))(torch.rand(3, 3, 32, 32))) == [
        "resnet.embedder",
        *(f"resnet.encoder.stages.{place}" for place in ("0.layers.0", "1.layers.0", "1.layers.1")),
        *("resnet.pooler", "classifier.1"),
    ]


def test_capsules_are_pooled_over_their_grid_alone():
    model = untrained("face-caps2", size=32, channels=3, classes=2).eval()
    features = LayerFeatures(adapter_for(model))(images := torch.rand(2, 3, 32, 32))
    expected = model.run(images).routed["layer1"].outputs.mean((1, 2)).flatten(1)
    torch.testing.assert_close(features["layer1"], expected, atol=1e-5, rtol=1e-4)
    assert list(features)[-3:] == ["layer4", "classes", "readout"]


def test_a_layer_that_runs_twice_or_is_changed_in_place():
    shared = nn.Tanh()
    model = nn.Sequential(nn.Flatten(), nn.Linear(12, 4), nn.ReLU(inplace=True), shared, shared)
    features = LayerFeatures(adapter_for(model))(images := torch.rand(5, 3, 2, 2))
    assert list(features) == ["1", "2", "3", "3#2"]
    torch.testing.assert_close(features["1"], model[:2](images).detach())


def test_the_command(root, tmp_path, capsys):
    routelens.save(untrained("cnn1", size=16, channels=1, classes=2), tmp_path / "cnn.pt")
    arguments = ["--model", f"{__file__}:seeing", tmp_path / "cnn.pt", "--swapped", root / "swapped", "--limit", 4]
    arguments += ["--other", root / "other", "--out", tmp_path]
    assert run_cli("arrangement", *arguments) == 0
    table = pd.read_csv(tmp_path / "arrangement.csv")
    assert list(table)[:6] == ["model", "layer", "placement", "paired_accuracy", "low", "high"]
    assert table.model.unique().tolist() == ["test_arrangement.py:seeing", "cnn", "template", "patches"]
    assert "unlike any training image" in capsys.readouterr().out
    assert {"arrangement.pdf", "arrangement_stimuli.png"} <= {path.name for path in tmp_path.iterdir()}
    assert "did you mean 'stem'" in refusal(capsys, "arrangement", "--model", *arguments[2:], "--layer", "stems")


class RedOnTop(nn.Module):
    def forward(self, images):
        return torch.stack([images[:, 0, 40:60].mean((1, 2)), images[:, 0, 72:92].mean((1, 2))], 1)


def test_a_class_that_the_intact_images_do_not_belong_to_is_refused(root):
    model = nn.Sequential(RedOnTop(), nn.Linear(2, 2))
    model[1].bias.data = torch.tensor([9.0, 0.0])
    with pytest.raises(InputError, match="that of class 0 is 1"):
        routelens.compositionality(model, root / "swapped", face_class=1, limit=4)


def test_a_template_passes_the_swap_test_and_the_conclusion_says_so(root, tmp_path):
    routelens.swap_parts_in_folder(root / "things", root / "boxes.csv", tmp_path, Recipe(unlike=True))
    table = routelens.compositionality(RedOnTop(), tmp_path, face_class=0)
    row = table.set_index("control").loc["in_place"]
    assert row.auroc == 1 and row.template_auroc == 1
    assert "no evidence" in against_baselines(table)
    assert "clearly above both;" in against_baselines(table.assign(template_auroc_high=0.9, patches_auroc_high=0.9))
