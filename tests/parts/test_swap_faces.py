"""`routelens swap-faces` on real files."""

import os
import shutil
import subprocess
import sys
import time

import dlib
import numpy as np
import pandas as pd
import pytest
from helpers import run_cli, shared
from PIL import Image

from routelens.data.images import find_images, read_image
from routelens.files import sole_writer
from routelens.parts import landmarks
from routelens.parts.baselines import blind_scores
from routelens.parts.journal import JOURNAL, read_journal
from routelens.parts.landmark_model import DEBIAN_COPY
from routelens.parts.layout import CONTROLS, counterpart
from routelens.parts.manifest import read_swapped
from routelens.parts.photo import PhotoSwapper


def swap(source, out, *options):
    return run_cli("swap-faces", "--in", source, "--out", out, *options)


def manifest_of(out):
    return pd.read_csv(out / "manifest.csv", keep_default_na=False).set_index("source")


def contents(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file() and not path.name.startswith(".")
    }


def copy_some(portraits, folder, count):
    folder.mkdir()
    for name in find_images(portraits)[:count]:
        shutil.copyfile(portraits / name, folder / name)
    return folder


@pytest.fixture
def photos(portraits, tmp_path):
    return copy_some(portraits, tmp_path / "photos", 6)


@pytest.fixture(scope="module")
def awkward(finder, tmp_path_factory):
    out = tmp_path_factory.mktemp("awkward")
    assert swap(shared("images"), out) == 0
    return out


def test_every_awkward_file_comes_out_as_listed(awkward):
    expected = pd.read_csv(shared("images/expected.csv")).set_index("file")
    manifest, journal = manifest_of(awkward), read_journal(awkward, {})
    assert manifest.status.to_dict() == expected.outcome[expected.outcome != "ignored"].to_dict()
    for name, row in expected[expected.outcome == "skipped"].iterrows():
        assert manifest.reason[name].partition(":")[0] == row.reason.partition(":")[0]
    swapped = expected[expected.outcome == "swapped"]
    assert len(find_images(awkward / "images")) == len(swapped)
    for name, row in swapped.iterrows():
        with Image.open(awkward / manifest.output[name]) as image:
            assert image.size == (row.upright_width, row.upright_height), name
            assert not image.getexif(), name
        centre = np.mean(journal[name][1].landmarks[17:], axis=0)
        allowed = max(5, row.upright_width / 100)
        np.testing.assert_allclose(centre, (row.face_centre_x, row.face_centre_y), atol=allowed, err_msg=name)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("phone_orientation6.jpg", id="face_recognition-381-rotated-phone-photo"),
        pytest.param("Zoë Müller 顔 (1).jpg", id="deepface-710-accented-name"),
        pytest.param("edge_cut.jpg", id="deepface-409-negative-coordinates"),
        pytest.param("grey.jpg", id="dlib-1242-grey-among-colour"),
    ],
)
def test_files_that_broke_other_tools(awkward, name):
    row = manifest_of(awkward).loc[name]
    assert row.output == f"images/{name}"
    swapped, intact = (read_image(awkward / counterpart(row.output, kind)) for kind in ("swapped", "intact"))
    x, y, width, height = map(int, row[["face_x", "face_y", "face_width", "face_height"]])
    change = np.abs(swapped.astype(int) - intact)
    assert min(x, y) >= 0
    assert change[y : y + height, x : x + width].mean() > 3
    assert not change[y + height + 16 :].any()


def test_finder_metadata_does_not_stop_a_run(photos, tmp_path):
    """Reported as ml4a/ml4a#49."""
    (photos / ".DS_Store").write_bytes(b"\0\0\0\1Bud1")
    assert swap(photos, tmp_path / "out") == 0
    assert manifest_of(tmp_path / "out").status.tolist() == 6 * ["swapped"]


def test_landmarks_are_close_to_those_of_the_authors_settings(finder, portraits):
    detector, predictor = dlib.get_frontal_face_detector(), dlib.shape_predictor(str(DEBIAN_COPY))
    distances = []
    for name in find_images(portraits):
        grey = np.asarray(Image.open(portraits / name).convert("L"))
        face, boxes = finder.find(read_image(portraits / name)), detector(grey, 1)
        if face and boxes:
            points = np.array([(p.x, p.y) for p in predictor(grey, boxes[0]).parts()])
            eyes = np.linalg.norm(points[36:42].mean(0) - points[42:48].mean(0))
            distances.append(np.linalg.norm(face.landmarks - points, axis=1).mean() / eyes)
    assert len(distances) >= 0.99 * 320
    assert np.mean(distances) < 0.015


@pytest.mark.parametrize("shape", [(1, 1), (1, 4000), (30000, 2), (300, 300)])
def test_blank_and_degenerate_images_have_no_face(finder, shape):
    assert finder.find(np.zeros((*shape, 3), np.uint8)) is None


def test_bytes_depend_on_the_seed_but_not_on_other_files(photos, portraits, tmp_path):
    fewer = copy_some(portraits, tmp_path / "fewer", 2)
    runs = {
        "all": (photos,),
        "some": (fewer,),
        "pinned": (fewer, "--donors", photos),
        "seed": (photos, "--seed", 1),
    }
    for name, (source, *options) in runs.items():
        assert swap(source, tmp_path / name, *options) == 0
    everything = contents(tmp_path / "all")
    for name, data in contents(tmp_path / "some").items():
        if name.endswith(".jpg"):
            assert (tmp_path / "pinned" / name).read_bytes() == everything[name]
            assert data == everything[name] or "donor" in name
    assert contents(tmp_path / "seed/images") != contents(tmp_path / "all/images")


def test_controls_are_encoded_alike_and_differ_only_in_the_face(photos, tmp_path):
    assert swap(photos, tmp_path / "out") == 0
    images = [Image.open(tmp_path / "out" / counterpart("images/1280.jpg", k)) for k in ("swapped", *CONTROLS)]
    assert len({image.tobytes() for image in images}) == 5
    assert len({image.crop((0, 0, 128, 24)).tobytes() for image in images}) == 1
    assert all(image.quantization == images[0].quantization for image in images)


def test_options_reach_the_images(photos, finder, tmp_path):
    assert swap(photos, tmp_path / "out", "--pairs", "nose:mouth", "--format", "png", "--no-controls") == 0
    assert set(manifest_of(tmp_path / "out").pairs) == {"nose:mouth"}
    assert not (tmp_path / "out/controls").exists()
    original = read_image(photos / "1280.jpg")
    changed = (read_image(tmp_path / "out/images/1280.jpg.png") != original).any(axis=2)
    for part in ("nose", "mouth"):
        region = finder.find(original).part(part).of(changed)
        assert region.mean() > 0.9
        region[:] = False
    assert not changed.any()


def test_a_donor_is_another_person(photos, tmp_path, capsys):
    for index, name in enumerate(find_images(photos)):
        (photos / name).rename(photos / f"00{index // 3 + 1}_{index}F30.JPG")
    assert swap(photos, tmp_path / "two") == 0
    assert all(donor[:3] != name[:3] for name, donor in manifest_of(tmp_path / "two").donor.items())
    for path in list(photos.glob("002*")):
        path.unlink()
    assert swap(photos, tmp_path / "one") == 0
    assert "--donors" in capsys.readouterr().out
    assert not (tmp_path / "one/controls/donor").exists()


def test_an_interrupted_run_does_only_what_is_left(photos, tmp_path, monkeypatch):
    assert swap(photos, tmp_path / "whole") == 0
    real_swap, calls = PhotoSwapper.swap, []

    def interrupting(self, photo, donor):
        calls.append(photo.name)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return real_swap(self, photo, donor)

    monkeypatch.setattr(PhotoSwapper, "swap", interrupting)
    assert swap(photos, tmp_path / "out") == 130
    with (tmp_path / "out" / JOURNAL).open("a") as journal:
        journal.write('\n["a line cut sh')
    assert swap(photos, tmp_path / "out") == 0
    assert calls[4:] == ["1283.jpg", "1284.jpg", "1285.jpg"]
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


def test_a_killed_run_of_two_workers_resumes_to_the_bytes_of_one(portraits, tmp_path):
    photos, out = copy_some(portraits, tmp_path / "photos", 200), tmp_path / "out"
    arguments = ["swap-faces", "--in", photos, "--out", out, "--workers", "2"]
    with subprocess.Popen([sys.executable, "-m", "routelens", *arguments], stdout=subprocess.PIPE) as process:
        while process.poll() is None and not ((out / JOURNAL).exists() and b"\n" in (out / JOURNAL).read_bytes()):
            time.sleep(0.01)
        process.kill()
        process.communicate(timeout=60)  # the workers hold the pipe, so this also shows that they end
    assert read_journal(out, {})
    assert swap(photos, out, "--workers", 1) == swap(photos, tmp_path / "whole", "--workers", 1) == 0
    assert contents(out) == contents(tmp_path / "whole")


def test_a_script_without_a_main_guard_runs_two_workers_and_never_imports_torch(photos, tmp_path):
    (tmp_path / "script.py").write_text(
        "import sys, routelens\n"
        "swapped = routelens.swap_faces('photos', 'out', donors='photos', workers=2)\n"
        "print((swapped.manifest.donor != '').sum(), 'torch' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout == "6 False\n"


def test_a_second_run_follows_changes_to_the_photos(photos, tmp_path):
    assert swap(photos, tmp_path / "out", "--no-controls") == 0
    (photos / "1280.jpg").unlink()
    (photos / "1281.jpg").write_bytes(b"damaged")
    (tmp_path / "out/images/1282.jpg").unlink()
    (photos / "1283.jpg").write_bytes((photos / "1284.jpg").read_bytes())
    assert swap(photos, tmp_path / "out", "--no-controls") == swap(photos, tmp_path / "fresh", "--no-controls") == 0
    assert contents(tmp_path / "out") == contents(tmp_path / "fresh")


@pytest.mark.parametrize("out", ["photos", "photos/", "other/../photos", "link", "photos/new", "link/new", "."])
def test_the_input_is_never_written_to(photos, tmp_path, monkeypatch, capsys, out):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other").mkdir()
    (tmp_path / "link").symlink_to(photos)
    before = sorted(tmp_path.rglob("*")), contents(photos)
    assert swap(photos, out) == 2
    assert "overlaps" in capsys.readouterr().err
    assert (sorted(tmp_path.rglob("*")), contents(photos)) == before


def test_links_between_input_and_output_are_refused(photos, tmp_path):
    out, before = tmp_path / "out", contents(photos)
    assert swap(photos, out) == 0
    (photos / "linked.jpg").symlink_to(out / "images/1280.jpg")
    assert swap(photos, out) == 2
    (photos / "linked.jpg").unlink()
    shutil.rmtree(out / "images")
    (out / "images").symlink_to(photos)
    assert swap(photos, out, "--seed", 0) == 2
    assert contents(photos) == before


def test_other_work_in_the_output_folder_is_left_alone(photos, tmp_path, capsys):
    out = tmp_path / "out"
    assert swap(photos, out) == 0
    before = contents(out)
    assert swap(photos, out, "--seed", 1) == 2
    assert "another seed" in capsys.readouterr().err
    with sole_writer(out / "manifest.csv"):
        assert swap(photos, out) == 2
    (out / JOURNAL).unlink()
    assert swap(photos, out) == 2
    assert contents(out) == before


def test_odd_names_stay_text_and_broken_links_are_reported(photos, tmp_path):
    (photos / "1280.jpg").rename(photos / "=1+1.jpg")
    (photos / "1281.jpg").rename(photos / os.fsdecode(b"caf\xe9.jpg"))
    (photos / "gone.jpg").symlink_to(tmp_path / "nowhere.jpg")
    assert swap(photos, tmp_path / "out") == 0
    manifest = manifest_of(tmp_path / "out")
    assert manifest.reason["gone.jpg"].startswith("unreadable")
    assert manifest.output["'=1+1.jpg"] == "images/=1+1.jpg"
    assert sum((tmp_path / "out" / output).is_file() for output in manifest.output) == 6


def test_a_folder_without_faces_fails_but_is_accounted_for(finder, tmp_path):
    (tmp_path / "in").mkdir()
    assert swap(tmp_path / "in", tmp_path / "out") == 2
    Image.new("RGB", (64, 64)).save(tmp_path / "in/black.png")
    assert swap(tmp_path / "in", tmp_path / "out") == 1
    assert manifest_of(tmp_path / "out").reason.tolist() == ["no face found"]


def test_the_cached_detector_is_dlibs_own_and_a_cut_copy_is_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr(landmarks, "cache_folder", lambda: tmp_path)
    unpacked = landmarks._face_detector().__getstate__()
    [cached] = tmp_path.iterdir()
    cached.write_bytes(cached.read_bytes()[:1000])
    assert landmarks._face_detector().__getstate__() == unpacked
    monkeypatch.delattr(dlib, "get_frontal_face_detector")
    assert landmarks._face_detector().__getstate__() == unpacked


def test_a_wrong_landmark_file_is_refused(tmp_path, capsys):
    (tmp_path / "in").mkdir()
    Image.new("RGB", (64, 64)).save(tmp_path / "in/black.png")
    (tmp_path / "model.dat").write_bytes(b"BZh91AY&SY")
    assert swap(tmp_path / "in", tmp_path / "out", "--landmarks", tmp_path / "model.dat") == 2
    assert "unpack it" in capsys.readouterr().err


@pytest.mark.parametrize(("file", "kept"), [("images/1281.jpg", 0), ("controls/blanked/1282.jpg", 900)])
def test_a_rerun_mends_an_output_that_was_cut(photos, tmp_path, capsys, file, kept):
    assert swap(photos, tmp_path / "out") == 0
    whole = contents(tmp_path / "out")
    os.truncate(tmp_path / "out" / file, kept)
    assert swap(photos, tmp_path / "out") == 0
    assert "5 were done by an earlier run" in capsys.readouterr().out
    assert contents(tmp_path / "out") == whole


def test_a_donor_is_never_from_the_same_persons_folder(photos, tmp_path):
    for index, name in enumerate(find_images(photos)):
        (folder := photos / ("alice", "bob")[index % 2]).mkdir(exist_ok=True)
        (photos / name).rename(folder / name)
    assert swap(photos, tmp_path / "out") == 0
    manifest = manifest_of(tmp_path / "out")
    assert manifest.person.tolist() == 3 * ["alice"] + 3 * ["bob"]
    assert manifest.donor.str.partition("/")[0].tolist() == 3 * ["bob"] + 3 * ["alice"]
    assert swap(photos, tmp_path / "pinned", "--donors", photos / "alice") == 0
    assert (manifest_of(tmp_path / "pinned").donor != "").tolist() == 3 * [False] + 3 * [True]


def test_the_baselines_tell_swapped_portraits_from_intact_ones(portraits, tmp_path):
    assert swap(copy_some(portraits, tmp_path / "photos", 120), tmp_path / "out") == 0
    faces = read_swapped(tmp_path / "out")
    for rows in (faces, faces.drop(columns="boxes")):
        scores = blind_scores(tmp_path / "out", rows, {"in_place": rows, "swapped": rows})
        aurocs = {name: (x[:, None] > scores["swapped"][name]).mean() for name, x in scores["in_place"].items()}
        assert aurocs["template"] > 0.8 and aurocs["patches"] > 0.6
