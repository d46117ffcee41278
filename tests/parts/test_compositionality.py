"""The face test's statistics and command, on a made-up swapped set whose answers are known."""

import json
import shutil
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
import torch
from foreign import styles
from helpers import run_cli
from PIL import Image
from scipy.special import expit
from scipy.stats import mannwhitneyu

import routelens
from routelens import load
from routelens.analyses.compositionality import compositionality, score_faces, summarise_by_pair
from routelens.analyses.entropy import entropy
from routelens.csv_files import write_csv
from routelens.data.folders import list_folder
from routelens.errors import InputError
from routelens.parts.layout import file_digest, output_path
from routelens.parts.manifest import manifest_table, read_swapped
from routelens.parts.photo import PhotoResult
from routelens.parts.statistics import compare
from routelens.training.train import train

GREY = {"intact": 200, "in_place": 200, "donor": 150, "blanked": 0}
SWAPPED_GREY = {"nose:mouth": 50, "left_eye:right_eye": 200}


def test_auroc_is_mann_whitneys_with_ties():
    control, swapped = np.random.default_rng(0).integers([[3], [1]], 9, size=(2, 50)).astype(float)
    result = compare(control, swapped, np.arange(50) // 3)
    assert result["auroc"] == pytest.approx(mannwhitneyu(control, swapped).statistic / 50**2)
    assert result["fall"] == pytest.approx(1 - swapped.mean() / control.mean())


def test_intervals_match_a_plain_bootstrap_of_people():
    random = np.random.default_rng(1)
    people = np.repeat(np.arange(40), random.integers(1, 6, 40))
    control = 5 + random.normal(size=40)[people] + random.normal(0, 0.3, len(people))
    swapped = control - random.normal(1, 1, 40)[people]
    draws = [np.concatenate([np.flatnonzero(people == p) for p in random.integers(40, size=40)]) for _ in range(2000)]
    plain = {
        "auroc": [(control[rows, None] > swapped[rows]).mean() for rows in draws],
        "fall": [1 - swapped[rows].mean() / control[rows].mean() for rows in draws],
    }
    result = compare(control, swapped, people)
    for name, values in plain.items():
        low, high = np.percentile(values, [2.5, 97.5])
        assert (result[f"{name}_low"], result[f"{name}_high"]) == pytest.approx((low, high), abs=0.08 * (high - low))


def test_a_person_drawn_twice_does_not_lift_the_auroc():
    control = np.arange(8.0)  # each face beats its own swap and those of the people before it, whoever is drawn
    result = compare(control, control - 0.1, np.arange(8))
    assert [result[f"auroc{end}"] for end in ("", "_low", "_high")] == pytest.approx([36 / 64] * 3)


def test_intervals_are_paired_and_one_person_has_none():
    control = np.linspace(1, 100, 30)
    result = compare(control, control - 0.5, np.arange(30))
    assert (result["difference_low"], result["difference_high"]) == pytest.approx((0.5, 0.5))
    assert np.isnan(compare(control, control - 0.5, np.zeros(30))["fall_low"])


def save(pixels, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.astype(np.uint8)).save(path)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """data/{album, pets} with MORPH's names, and a swapped set of the whole album in plain greys."""
    root, random, outcomes = tmp_path_factory.mktemp("compositionality"), np.random.default_rng(0), []
    for index in range(60):
        name, pairs = f"{index // 2}_{index % 2}F30.png", list(SWAPPED_GREY)[index % 2]
        save(random.integers(128, 256, (16, 16, 3)), root / "data/album" / name)
        save(random.integers(128, size=(16, 16, 3)), root / f"data/pets/{index}.png")
        files = {}
        for kind, grey in (GREY | {"swapped": SWAPPED_GREY[pairs]}).items():
            files[kind] = output_path(name, kind, "png")
            save(np.full((20, 24, 3), grey), root / "swapped" / files[kind])
        digest = file_digest(root / "data/album" / name)
        outcomes.append(PhotoResult(name, pairs=pairs, donor="another.png", digest=digest, files=files))
    write_csv(manifest_table([*outcomes, PhotoResult("cat.png", "no face found")]), root / "swapped/manifest.csv")
    return root


@pytest.fixture(scope="module")
def checkpoints(root):
    common = {"data": str(root / "data"), "size": 16, "batch_size": 8, "device": "cpu"}
    train(root / "equal.pt", arch="face-caps1", links="uniform", steps=1, lr=1e-9, **common)
    train(root / "cnn.pt", arch="cnn2", steps=30, **common)
    return root / "equal.pt", root / "cnn.pt"


class Brightness(torch.nn.Module):
    """The log-odds of class 1 are `gain` times the mean pixel."""

    def __init__(self, gain=1.0):
        super().__init__()
        self.gain = gain

    def forward(self, images):
        return images.mean((1, 2, 3))[:, None] * torch.tensor([0.0, self.gain])


def test_a_model_with_known_scores(root):
    table = compositionality(Brightness(), root / "swapped", face_class=1).set_index("control")
    swapped = expit(np.array([50, 200]) / 255).mean()
    assert table.control_mean.to_dict() == pytest.approx({kind: expit(grey / 255) for kind, grey in GREY.items()})
    assert table.fall["intact"] == pytest.approx(1 - swapped / expit(200 / 255), rel=1e-5)
    assert table.auroc.to_dict() == {"intact": 0.75, "in_place": 0.75, "donor": 0.5, "blanked": 0.0}
    assert table.loc["intact", ["faces", "people", "held_out"]].tolist() == [60, 30, "unknown"]


def test_a_saturated_softmax_is_still_ranked(root):
    intact = compositionality(Brightness(gain=1000), root / "swapped", face_class=1).iloc[0]
    assert (intact.fall, intact.auroc) == (0, 0.75)


def test_by_pair_of_parts(root):
    table = summarise_by_pair(score_faces(Brightness(), root / "swapped", face_class=1))
    intact = table[table.control == "intact"].set_index("pair")
    assert intact.auroc.to_dict() == {"nose:mouth": 1.0, "right_eye:left_eye": 0.5}
    assert intact.faces.tolist() == [30, 30]


def test_only_held_out_people_are_scored(root, checkpoints, tmp_path):
    model = load(checkpoints[1])
    held_out = {name.replace("album", "images") for name in list_folder(root / "data").files["test"] if "album" in name}
    scored = score_faces(model, root / "swapped")
    assert set(scored.output) == held_out
    assert scored.iloc[0][["face_class", "held_out"]].tolist() == ["album", "yes"]
    everything = score_faces(model, root / "swapped", all_faces=True)
    assert (everything.output.nunique(), everything.held_out[0]) == (60, "no")

    # An older checkpoint has no fingerprints of its training files, so they are looked up in the folder.
    del model.info["training_files"]
    # They are known by their content under another name, and by their person when re-encoded.
    for name in ("album/test/1.png", "pets/test/1.png", "pets/train/1.png", "album/train/7_9F31.png"):
        save(np.zeros((16, 16, 3)), tmp_path / name)
    shutil.copy(root / "data/album/3_0F30.png", tmp_path / "album/train/renamed.png")
    left_out = set(everything.output) - set(score_faces(model, root / "swapped", data=tmp_path).output)
    assert left_out == {f"images/{person}_{n}F30.png" for person in (3, 7) for n in (0, 1)}


def test_nothing_is_guessed_when_the_data_has_moved(root, checkpoints):
    model = load(checkpoints[1])
    model.info["data_path"] = str(root / "gone")
    assert score_faces(model, root / "swapped", face_class="album").held_out[0] == "yes"
    del model.info["training_files"]
    with pytest.raises(InputError, match="--data"):
        score_faces(model, root / "swapped")
    with pytest.raises(InputError, match="--face-class, one of: album, pets"):
        score_faces(model, root / "swapped", all_faces=True)
    assert score_faces(model, root / "swapped", all_faces=True, face_class="album").held_out[0] == "unknown"


def test_the_command_takes_capsules_and_cnns_together(root, checkpoints, tmp_path, capsys):
    assert run_cli("compositionality", "--model", *checkpoints, "--swapped", root / "swapped", "--out", tmp_path) == 0
    assert "equal is a collapsed run" in capsys.readouterr().out
    table = pd.read_csv(tmp_path / "compositionality.csv").set_index(["model", "measure", "control"]).sort_index()
    lengths = load(checkpoints[0])(torch.full((1, 3, 16, 16), 200 / 255))[0].detach()
    assert table.control_mean["equal", "length", "intact"] == pytest.approx(lengths[0].item(), rel=1e-3)
    assert table.control_mean["equal", "score", "intact"] == pytest.approx(lengths.softmax(0)[0].item())
    assert table.entropy["equal"].tolist() == pytest.approx(8 * [5.0])
    assert table.entropy["cnn"].isna().tolist() == 4 * [True]
    assert table.fall["cnn", "score", "intact"] > 0.1
    assert Image.open(tmp_path / "compositionality.png").width > 1000


def test_json_and_a_missing_donor_control(root, checkpoints, tmp_path, capsys):
    folder = shutil.copytree(root / "swapped", tmp_path / "swapped")
    pd.read_csv(folder / "manifest.csv").assign(donor="").to_csv(folder / "manifest.csv", index=False)
    assert run_cli("compositionality", "--model", checkpoints[1], "--swapped", folder, "--out", tmp_path, "--json") == 0
    assert [row["control"] for row in json.loads(capsys.readouterr().out)] == ["intact", "in_place", "blanked"]


@pytest.mark.parametrize(
    ("removed", "message"),
    [("manifest.csv", "no manifest.csv"), ("controls", "--no-controls"), ("images/0_0F30.png", "0_0F30.png")],
)
def test_an_incomplete_set_is_refused(root, tmp_path, removed, message):
    folder = shutil.copytree(root / "swapped", tmp_path / "swapped")
    (folder / removed).rename(tmp_path / "aside")
    with pytest.raises(InputError, match=message):
        score_faces(Brightness(), folder, face_class=1)


def test_a_manifest_saved_by_a_spreadsheet(root, tmp_path):
    table = pd.read_csv(root / "swapped/manifest.csv")
    table.to_csv(tmp_path / "manifest.csv", sep=";", index=False, encoding="utf-8-sig", lineterminator="\r\n")
    pd.testing.assert_frame_equal(read_swapped(tmp_path), read_swapped(root / "swapped"))


def test_only_the_models_own_folder_shows_that_faces_are_held_out(root, checkpoints, tmp_path):
    model, moved = load(checkpoints[1]), shutil.copytree(root / "data", tmp_path / "moved")
    del model.info["training_files"]
    assert score_faces(model, root / "swapped", data=moved).held_out[0] == "yes"
    assert score_faces(Brightness(), root / "swapped", data=moved, face_class=1).held_out[0] == "unknown"
    for path in (moved / "album").glob("1*"):
        path.unlink()
    assert score_faces(model, root / "swapped", data=moved).held_out[0] == "unknown"
    (moved / "album").rename(moved / "faces")
    with pytest.raises(InputError, match="its classes are faces, pets, and the model's are album, pets"):
        score_faces(model, root / "swapped", data=moved)


class Routed(torch.nn.Module):
    def __init__(self, iters=1):
        super().__init__()
        self.layer = styles.Plain(12, 2, iters=iters, scale=2)

    def forward(self, images):
        return self.layer(images.reshape(-1, 12, 4)).norm(dim=-1)


def test_the_command_takes_a_model_of_your_own_beside_a_checkpoint(root, checkpoints, tmp_path):
    torch.save((model := Routed(3)).state_dict(), tmp_path / "state.pt")
    own = (f"{__file__}:Routed", "--weights", tmp_path / "state.pt", "--model-arg", "iters=3", "--input-size", 4)
    rest = ("--swapped", root / "swapped", "--face-class", 0, "--out", tmp_path)
    assert run_cli("compositionality", "--model", checkpoints[1], *own, *rest) == 0
    row = pd.read_csv(tmp_path / "compositionality.csv").query("model == 'test_compositionality.py:Routed'").iloc[0]
    intact = torch.full((2, 3, 4, 4), 200 / 255)
    assert row.control_mean == pytest.approx(model(intact).softmax(1)[0, 0].item(), rel=1e-5)
    assert row.entropy == pytest.approx(entropy(model, intact).entropy[0], abs=1e-5)


def test_one_face_is_printed_without_an_interval(root, checkpoints, tmp_path, capsys):
    arguments = ("--model", checkpoints[1], "--swapped", root / "swapped", "--limit", 1, "--out", tmp_path)
    assert run_cli("compositionality", *arguments) == 0
    printed = capsys.readouterr().out
    assert "no interval" in printed and "nan" not in printed.partition("Wrote")[0]


def test_a_report_on_other_data_still_leaves_out_training_faces(root, checkpoints, tmp_path):
    for name in ("album/test/1.png", "pets/test/1.png", "pets/train/1.png", "album/train/1.png"):
        save(np.zeros((16, 16, 3)), tmp_path / "other" / name)
    arguments = ("--swapped", root / "swapped", "--data", tmp_path / "other", "--out", tmp_path)
    assert run_cli("report", "--model", checkpoints[1], *arguments) == 0
    row = pd.read_csv(tmp_path / "compositionality.csv").iloc[0]
    assert (row.faces, row.held_out) == (score_faces(load(checkpoints[1]), root / "swapped").output.nunique(), "yes")


def test_training_faces_that_were_moved_into_the_test_folder_are_still_left_out(root, tmp_path):
    data = tmp_path / "data"
    for split, people in {"train": range(20), "test": range(20, 30)}.items():
        for person in people:
            for folder, name in [("album", f"{person}_0F30.png"), ("pets", f"{person}.png")]:
                (data / folder / split).mkdir(parents=True, exist_ok=True)
                shutil.copy(root / "data" / folder / name, data / folder / split / f"{person}.png")
    common = {"arch": "cnn2", "data": str(data), "size": 16, "steps": 1, "device": "cpu"}
    model = train(tmp_path / "first.pt", **common)
    for person in range(15):
        (data / f"album/train/{person}.png").rename(data / f"album/test/renamed{person}.png")
    continued = train(tmp_path / "second.pt", init_from=str(tmp_path / "first.pt"), **common)
    for each in (model, continued):
        scored = score_faces(each, root / "swapped")
        assert set(scored.identity) == {f"person {n}" for n in range(20, 30)}
        assert scored.held_out[0] == "yes"
    del model.info["training_files"]
    assert score_faces(model, root / "swapped").held_out[0] == "unknown"


@pytest.mark.parametrize(
    ("output", "face_class", "refused"),
    [
        (torch.arange(32.0).sin(), 0, True),
        (torch.arange(32.0).sin(), None, True),
        (torch.tensor([0.8, -0.6, 0.0]), 0, True),
        (torch.tensor([1.0, 0.0, 7.0, -2.0]), 2, False),
    ],
)
def test_an_embedding_is_not_taken_for_class_scores(root, output, face_class, refused):
    model = routelens.adapt(Brightness(), scores=lambda scores: output.expand(len(scores), -1))
    with pytest.raises(InputError, match="routelens arrangement") if refused else nullcontext():
        assert compositionality(model, root / "swapped", face_class=face_class).fall[0] == 0
