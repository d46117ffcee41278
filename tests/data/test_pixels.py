"""Scenes in pixels and overlapping digits: their true parents, and `recovery` on a map of the image."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import run_cli, shared
from numpy.random import RandomState
from torch.testing import assert_close

import routelens
from routelens.analyses.parse.truth import links_of_pixels
from routelens.capture.trace import LayerTrace
from routelens.data.dataset import Dataset
from routelens.data.multi_mnist import overlaid
from routelens.data.scene_images import GLYPHS, SceneImages, templates
from routelens.data.scenes import COUNTS


def glyph_model(router="leave-one-out", arch="glyph-caps"):
    task = routelens.Task(tuple("ABCDEFGH"), (1, 40, 40), 40)
    return routelens.build(arch, task, routelens.Routing(router)).eval()


def test_a_label_is_true_just_where_the_template_is_drawn_and_the_parents_mark_its_glyphs():
    scenes = SceneImages(objects=1, noise=0.4).draw(200, RandomState(0))
    ink = torch.from_numpy(scenes.stored > 127).float()
    for kind, (glyphs, corners) in enumerate(zip(*templates(), strict=True)):
        template = torch.zeros(15, 15)
        for glyph, (row, column) in zip(glyphs, corners, strict=True):
            template[row : row + 3, column : column + 3] = torch.from_numpy(GLYPHS[glyph])
        found = (torch.conv2d(ink, template[None, None]) == template.sum()).nonzero().numpy()
        assert len(found) and list(found[:, 0]) == list(scenes.labels[:, kind].nonzero()[0])
        centres = [[scene, *centre] for scene, _, *origin in found for centre in corners + origin + 1]
        assert sorted(centres) == np.argwhere(scenes.parents["parents"] == kind).tolist()
    assert scenes.labels.any(1).mean() == pytest.approx(0.6, abs=0.1)
    assert (ink.sum((1, 2, 3)) >= 20).all()  # A decoy has its four glyphs too.


def test_a_pixel_belongs_to_the_one_digit_that_inks_it():
    stored = np.zeros((3, 1, 28, 28), np.uint8)
    for digit in range(3):
        stored[digit, 0, 8:18, 8:18] = 200 + digit
    pairs = overlaid(Dataset(stored, np.arange(3), tuple("012")), 50, RandomState(0))
    assert pairs.stored.shape == (50, 1, 36, 36) and (pairs.labels.sum(1) == 2).all()
    for image, labels, parents in zip(pairs.stored[:, 0], pairs.labels, pairs.parents["parents"], strict=True):
        assert (image[parents >= 0] - 200 == parents[parents >= 0]).all()
        both = ((image > 0) & (parents < 0)).sum()
        assert [(parents == digit).sum() for digit in labels.nonzero()[0]] == [100 - both] * 2


def test_a_pixel_takes_the_links_of_the_nearest_input():
    places = torch.tensor([[[0.25, 0.1], [0.75, 0.7]]])  # the pixels (0, 0) and (1, 3)
    links = links_of_pixels(LayerTrace([torch.eye(2)[None]], places=places), 2, 5)
    assert links.argmax(-1).view(2, 5).tolist() == [[0, 0, 1, 1, 1], [0, 0, 1, 1, 1]]


@pytest.mark.parametrize("router", ["leave-one-out", "dynamic"])
def test_recovery_scores_each_glyph_by_the_input_at_its_centre(router):
    scenes, model = SceneImages(objects=1, decoys=0).draw(16, RandomState(0)), glyph_model(router)
    with routelens.capture(model) as trace:
        model(torch.from_numpy(scenes.stored))
    rows, columns = (40 * trace["objects"].places).long().unbind(-1)
    parents = torch.from_numpy(scenes.parents["parents"])[torch.arange(16)[:, None], rows, columns]
    assert (parents >= 0).sum() == 64
    by_input = routelens.recovery(
        model, [{"images": torch.from_numpy(scenes.stored) / 255, "parents": parents}], [2, 3]
    )
    by_pixel = routelens.recovery(model, scenes, [2, 3])
    pd.testing.assert_frame_equal(*(each.drop(columns="orphan_link") for each in (by_pixel, by_input)), atol=1e-5)


def test_the_model_exports_with_a_dynamic_batch():
    model, images = glyph_model(), torch.rand(4, 1, 40, 40)
    program = torch.export.export(model, (images,), dynamic_shapes=({0: torch.export.Dim("batch")},))
    assert_close(program.module()(images[:3]), model(images[:3]), atol=1e-4, rtol=1e-4)


def test_digits_train_and_are_recovered_from_a_checkpoint_and_from_its_trace(tmp_path, monkeypatch):
    monkeypatch.setitem(COUNTS, "train", 64)
    monkeypatch.setitem(COUNTS, "test", 16)
    monkeypatch.chdir(tmp_path)
    data = ["--data", "multi-mnist", "--data-dir", shared("data/mnist")]
    assert run_cli("train", "--arch", "grid-caps", *data, "--steps", 2, "--device", "cpu", "--out", "m.pt") == 0
    assert run_cli("capture", "--model", "m.pt", "--iters", 3) == 0
    for model, out in [("m.pt", "live"), ("results/trace.npz", "saved")]:
        assert run_cli("recovery", "--model", model, "--iters", 3, "--out", out) == 0
    live, saved = (pd.read_csv(f"{out}/recovery.csv") for out in ("live", "saved"))
    assert live.inputs[0] > 1000 and live.brier[0] == pytest.approx(saved.brier[0])


@pytest.mark.parametrize(
    ("data", "words"),
    [("scene-images:objects=9", "objects must be from 1 to 8"), ("multi-mnist:seed=-1", "seed must be from 0")],
)
def test_a_bad_option_is_named(data, words):
    with pytest.raises(routelens.InputError, match=words):
        routelens.load_data(data)


def test_a_study_trains_on_the_pairs_and_not_on_the_digits_that_they_are_made_from(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(routelens.__path__[0] + "/data/sample", "mnist")
    study = 'data = "multi-mnist"\nmetrics = ["parent_accuracy"]\nmodels = { grid = { arch = "grid-caps" } }'
    (tmp_path / "pairs.toml").write_text(study)
    assert run_cli("reproduce", "pairs.toml", "--scale", "smoke", "--data-dir", tmp_path, "--device", "cpu") == 0
    assert routelens.load(next(tmp_path.glob("runs/*/ckpt.pt"))).task.image_shape == (1, 36, 36)
