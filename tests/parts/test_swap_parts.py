"""`routelens swap-parts`, and what it shares with `swap-faces`: curation and the choice of donors."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import refusal, run_cli
from parts.drawn import HEADER, draw_objects
from PIL import Image

from routelens.data.images import read_image
from routelens.parts.boxes import read_boxes
from routelens.parts.people import people_in
from routelens.parts.swap import Box


@pytest.fixture
def rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return draw_objects(tmp_path, names=["0.png", "1.png", "2.png", "sub/café.png"])


def swap(*options, boxes="boxes.csv", out="out"):
    assert run_cli("swap-parts", "--in", "things", "--boxes", boxes, "--out", out, "--format", "png", *options) == 0
    return pd.read_csv(f"{out}/manifest.csv", keep_default_na=False).set_index("source")


def test_the_boxes_change_places_and_the_manifest_keeps_them(rows, tmp_path):
    row = swap("--pairs", "Left_Lamp:grille").loc["0.png"]
    boxes = {part: Box(*box) for part, box in json.loads(row.boxes).items()}
    assert [f"0.png,{part.replace('_', ' ')},{','.join(map(str, box))}" for part, box in boxes.items()] == sorted(
        rows[:3]
    )
    before, after = read_image(tmp_path / "things/0.png"), read_image(tmp_path / "out" / row.output)
    assert (boxes["grille"].of(after) == boxes["left_lamp"].of(before)).all()
    assert (boxes["right_lamp"].of(after) == boxes["right_lamp"].of(before)).all()
    assert sorted(path.name for path in (tmp_path / "out/controls").iterdir()) == [
        *("blanked", "donor", "in_place", "intact")
    ]


@pytest.mark.parametrize(
    ("encoding", "change"),
    [
        ("utf-8-sig", lambda text: text.replace("\n", "\r\n")),
        ("cp1252", lambda text: text.replace(",", ";").replace(";14;14", ";14,0;13,75")),
        ("utf-16", lambda text: text.replace(",", "\t")),
        ("utf-8", lambda text: "Boxes, drawn in May,,,,\n\n" + text.title().replace("Png", "PNG") + "\n,,,,,\n"),
        ("utf-8", lambda text: "\n".join([HEADER, *text.splitlines()[:0:-1], text.splitlines()[1]])),
        ("utf-8", lambda text: text.replace("sub/", "C:\\data\\things\\sub\\").replace("0.png", "./0.png")),
        ("utf-8", lambda text: text.replace("sub/", "").replace(",", ", ")),
    ],
)
def test_a_file_as_a_spreadsheet_saves_it(rows, tmp_path, encoding, change):
    names, clean = ["0.png", "1.png", "2.png", "sub/café.png"], tmp_path / "boxes.csv"
    (saved := tmp_path / "saved.csv").write_bytes(change(clean.read_text(encoding="utf-8")).encode(encoding))
    assert read_boxes(saved, tmp_path / "things", names) == read_boxes(clean, tmp_path / "things", names)


def test_a_bad_box_is_skipped_with_its_reason(rows, tmp_path, capsys):
    bad = [
        "0.png,door,5,5,0,9",
        "0.png,roof,500,5,9,9",
        '0.png,seat,"1,234",5,9,9',
        "0.png,,1,1,9,9",
        "9.png,a,1,1,9,9",
    ]
    (tmp_path / "bad.csv").write_text("\n".join([HEADER, *rows[:4], *rows[9:], *bad]), encoding="utf-8")
    manifest = swap(boxes="bad.csv")
    assert manifest.reason.tolist() == ["", "no two parts to interchange", "no boxes", "", "no such image"]
    assert manifest.skipped_boxes["0.png"].split("; ") == [
        "a box: it names no part",
        "door: it is less than a pixel wide or high",
        "seat: its x is '1,234', which is no number of pixels",
        "roof: it lies outside the image",
    ]
    assert "roof: it lies outside" in capsys.readouterr().out
    assert manifest.loc["0.png", ["pairs", "donor"]].tolist() == [swap(out="clean").pairs["0.png"], "sub/café.png"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "image,part,x1,y1,x2,y2\n0.png,a,1,1,9,9", "columns x, y, width, height"),
        ("a.csv", f"{HEADER}\n0.png,a,0.1,0.1,0.2,0.2", "less than a pixel"),
        ("a.csv", f"{HEADER}\n7.png,a,1,1,9,9", "none of the images"),
        ("a.csv", f"{HEADER}\n0.png,a,1,5,1,9,9", "more cells than the header"),
        ("a.csv", "", "does not name the columns"),
        ("a.json", "[1]", "not a file of COCO keypoints"),
    ],
)
def test_a_file_that_cannot_be_used(rows, tmp_path, capsys, name, text, message):
    (tmp_path / name).write_text(text)
    assert message in refusal(capsys, "swap-parts", "--in", "things", "--boxes", name, "--out", "out")


def test_coco_keypoints_of_the_largest_object(rows, tmp_path):
    coco = {
        "images": [{"id": 7, "file_name": "0.png"}],
        "categories": [{"id": 1, "keypoints": ["nose", "left_eye", "ear", "tail"]}],
        "annotations": [
            {
                "image_id": 7,
                "category_id": 1,
                "bbox": [0, 0, 80, 60],
                "keypoints": [20, 30, 2, 50, 30, 2, 9, 9, 1, 0, 0, 0],
            },
            {"image_id": 7, "category_id": 1, "bbox": [0, 0, 20, 20], "keypoints": [5, 5, 2] * 4},
        ],
    }
    (tmp_path / "coco.json").write_text(json.dumps(coco))
    assert json.loads(swap(boxes="coco.json").boxes["0.png"]) == {
        "left_eye": [44, 24, 12, 12],
        "nose": [14, 24, 12, 12],
    }


def test_two_parts_of_one_name_are_numbered_and_never_paired_as_unlike(rows, tmp_path):
    text = (tmp_path / "boxes.csv").read_text(encoding="utf-8")
    (tmp_path / "boxes.csv").write_text(text.replace("left ", "").replace("right ", ""), encoding="utf-8")
    manifest = swap("--unlike-pairs")
    assert set(json.loads(manifest.boxes["0.png"])) == {"lamp", "lamp_2", "grille"}
    assert manifest.pairs.str.contains("grille").all()


def test_a_changed_box_is_swapped_again(rows, tmp_path):
    first = swap()
    (tmp_path / "boxes.csv").write_text("\n".join([HEADER, "0.png,left lamp,1,1,9,9", *rows[1:]]), encoding="utf-8")
    assert (swap().boxes != first.boxes).tolist() == [True, False, False, False]


@pytest.mark.parametrize("older", [False, True])
def test_curation_of_the_manifest_is_kept(rows, tmp_path, older):
    table = swap().drop("0.png").assign(note=["blurred", "", ""])
    table.loc["2.png", "status"], table.loc["sub/café.png", "person"] = "skipped", "Ann"
    table.to_csv("out/manifest.csv", sep=";", encoding="cp1252")
    if older:
        (tmp_path / "out/.manifest-as-written.csv").unlink()
    for _ in range(2):
        pd.testing.assert_frame_equal((again := swap()).drop(columns="donor"), table.drop(columns="donor"))
        assert set(again.donor) == {"1.png", "sub/café.png"}

    # The deleted photo stays out under another name. A new photo comes in, even under the old name.
    (tmp_path / "things/0.png").rename(tmp_path / "things/9.png")
    shutil.copy(tmp_path / "other/0.png", tmp_path / "things/0.png")
    moved = [row.replace("0.png", "9.png") for row in rows[:3]]
    (tmp_path / "boxes.csv").write_text("\n".join([HEADER, *rows, *moved]), encoding="utf-8")
    assert swap().index.tolist() == ["0.png", "1.png", "2.png", "sub/café.png"]
    (tmp_path / "out/manifest.csv").unlink()
    assert swap().status.tolist() == 5 * ["swapped"]


def test_pairs_may_be_spelled_as_in_the_file(rows):
    assert set(swap("--pairs", "Left Lamp: Grille").pairs) == {"left_lamp:grille"}


def test_a_copy_of_a_photo_is_never_its_donor(rows, tmp_path):
    for name in ("1.png", "2.png"):
        shutil.copy(tmp_path / "things/0.png", tmp_path / "things" / name)
    assert swap().donor.tolist()[:3] == 3 * ["sub/café.png"]


def test_a_donors_parts_take_the_colour_of_those_they_cover(rows, tmp_path):
    Image.fromarray(read_image(tmp_path / "things/0.png") // 2).save(tmp_path / "things/0.png")
    row = swap("--pairs", "left_lamp:grille").loc["0.png"]
    grille = Box(*json.loads(row.boxes)["grille"])
    intact, donor = (grille.of(read_image(tmp_path / f"out/controls/{kind}/0.png")) for kind in ("intact", "donor"))
    assert (intact != donor).any()
    np.testing.assert_allclose(donor.mean((0, 1)), intact.mean((0, 1)), atol=0.5)


@pytest.mark.parametrize(
    ("names", "people"),
    [
        (["alice/1.jpg", "alice/2019/2.jpg", "bob/1.jpg", "3.jpg"], ["alice", "alice", "bob", ""]),
        (["lfw/train/alice/1.jpg", "lfw/test/alice/2.jpg", "lfw/test/bob/1.jpg"], ["alice", "alice", "bob"]),
        (["faces/train/1.jpg", "faces/test/2.jpg"], ["", ""]),
        (["a/007_1M30.JPG", "b/7_2M31.JPG"], ["person 7", "person 7"]),
    ],
)
def test_whom_a_path_shows(names, people):
    assert list(people_in(names).values()) == people
