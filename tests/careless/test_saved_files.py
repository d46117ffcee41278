"""Files as other programs save them, and files that claim more than they hold."""

import io
import json
import shutil
import struct
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import refusal, run_cli, untrained
from hypothesis import given, strategies as st
from PIL import Image

import routelens
from routelens import InputError
from routelens.csv_files import read_csv
from routelens.data.images import read_image

VERSION_1 = Path(__file__).parents[1] / "formats/version1"


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("wrapped", [torch.nn.DataParallel, lambda model: torch.compile(model, backend="eager")])
def test_a_wrapped_model_is_saved_as_the_plain_one(wrapped):
    model, images = untrained("capsnet-small").eval(), torch.rand(2, 1, 28, 28)
    routelens.save(wrapped(model), "m.pt")
    assert torch.equal(routelens.load("m.pt")(images), model(images))


def test_a_model_of_your_own_has_no_checkpoint():
    with pytest.raises(InputError, match="state_dict"):
        routelens.save(torch.nn.Linear(2, 2), "m.pt")


def test_a_checkpoint_saved_on_a_gpu_opens_without_one(monkeypatch):
    contents = torch.load(VERSION_1 / "ckpt.pt", weights_only=True)
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:7")
        torch.save(contents, "gpu.pt")
    assert b"cuda:7" in Path("gpu.pt").read_bytes()
    assert torch.equal(routelens.load("gpu.pt").readout.weight, contents["weights"]["readout.weight"])


@pytest.mark.parametrize(
    ("arch", "size", "options", "message"),
    [
        ("capsnet", 4000, {}, "the limit is 1,000,000,000"),
        ("caps1", 10**9, {}, "from 1 to 4096"),
        ("resnet34-caps", 32, {"capsule_layers": 10**9}, "from 1 to 64"),
    ],
)
def test_a_checkpoint_that_claims_a_vast_model(arch, size, options, message, capsys):
    contents = torch.load(VERSION_1 / "ckpt.pt", weights_only=True)
    contents["task"]["size"] = size
    contents["info"] |= {"arch": arch, "options": options}
    torch.save(contents, "vast.pt")
    assert message in refusal(capsys, "entropy", "--model", "vast.pt")


@pytest.mark.parametrize("opening", [routelens.load, routelens.load_trace, routelens.load_data])
def test_an_archive_that_claims_a_terabyte(opening):
    with zipfile.ZipFile("vast.npz", "w") as archive:
        archive.writestr("index.json", "{}")
        archive.filelist[0].file_size = 2**40
    with pytest.raises(InputError, match="the limit is 32 GiB"):
        opening("vast.npz")


def test_an_array_that_claims_more_than_it_holds():
    with zipfile.ZipFile("d.npz", "w") as archive:
        for name in ("images.npy", "labels.npy"):
            with archive.open(name, "w") as file:
                header = {"descr": "|u1", "fortran_order": False, "shape": (10**4, 10**3, 10**3)}
                np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(InputError, match="too short"):
        routelens.load_data("d.npz")


def test_smallnorb_pixels_that_would_be_enlarged_past_the_limit():
    Path("smallnorb-5-testing-dat.mat").write_bytes(struct.pack("<6i", 0x1E3D4C55, 4, 1, 2**24, 1, 1) + bytes(2**24))
    Path("smallnorb-5-testing-cat.mat").write_bytes(struct.pack("<6i", 0x1E3D4C54, 1, 1, 1, 1, 0))
    with pytest.raises(InputError, match="the limit is 32 GiB"):
        routelens.load_data(Path.cwd())


def small_npz():
    buffer = io.BytesIO()
    np.savez_compressed(buffer, images=np.zeros((10, 2, 2), np.uint8), labels=np.arange(10) % 2)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("whole", "read"),
    [
        (small_npz(), lambda path: routelens.load_data(path).labels.tolist()),
        ((VERSION_1 / "trace.npz").read_bytes(), lambda path: routelens.entropy(routelens.load_trace(path)).to_dict()),
    ],
    ids=["data", "trace"],
)
@given(place=st.floats(0, 1, exclude_max=True), junk=st.binary(min_size=1, max_size=4))
def test_a_damaged_archive_gives_the_same_numbers_or_is_refused(whole, read, tmp_path_factory, place, junk):
    path, start = tmp_path_factory.mktemp("fuzz") / "a.npz", int(place * len(whole))
    path.write_bytes(whole)
    right = read(path)
    path.write_bytes(whole[:start] + junk + whole[start + len(junk) :])
    try:
        assert read(path) == right
    except InputError as error:
        assert "a.npz" in str(error)


def test_an_archive_with_a_name_that_is_not_text():
    np.savez("d.npz", images=np.zeros((2, 2, 2)), labels=np.zeros(2), é=0)
    Path("d.npz").write_bytes(Path("d.npz").read_bytes().replace("é.npy".encode(), b"\xd0\x00.npy"))
    with pytest.raises(InputError, match="damaged"):
        routelens.load_data("d.npz")


def test_a_name_that_the_terminal_cannot_show(results, monkeypatch):
    results.rename("λ")
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(printed := io.BytesIO(), "cp1252"))
    assert run_cli("figures", "--out", "λ") == 0
    assert printed.getvalue().startswith(rb"Wrote \u03bb")


def test_a_drawing_on_a_transparent_ground_stays_visible():
    pixels = np.zeros((1, 2, 4), np.uint8)
    pixels[0, 0, 3] = 255
    Image.fromarray(pixels).save("ink.png")
    assert read_image(Path("ink.png")).tolist() == [[[0, 0, 0], [255, 255, 255]]]


def test_floating_point_images_are_scaled_or_refused():
    Image.fromarray(np.array([[0, 0.2, 1]], np.float32)).save("unit.tif")
    assert read_image(Path("unit.tif"))[0, :, 0].tolist() == [0, 51, 255]
    for values in (np.array([[-3, 900]], np.float32), np.array([[0, 2**20]], np.int32)):
        Image.fromarray(values).save("wild.tif")
        with pytest.raises(InputError, match="values run from"):
            read_image(Path("wild.tif"))


def test_settings_as_notepad_saves_them(capsys):
    Path("run.toml").write_bytes('\ufeffarch = "capsnet-small"\r\nsteps = 1\r\nrecord_limit = 2\r\n'.encode())
    assert run_cli("train", "--config", "run.toml", "--out", "Zoë Müller/my run.pt") == 0
    assert routelens.load("Zoë Müller/my run.pt").info["settings"]["steps"] == 1
    Path("run.toml").write_text(r'data = "C:\Users\zoe\data"')
    assert "single quotes" in refusal(capsys, "train", "--config", "run.toml")


@pytest.fixture
def results():
    return shutil.copytree(VERSION_1 / "results", Path("results"))


def saved_again(folder, **options):
    table = pd.read_csv(folder / "runs.csv", dtype={"variant": str})
    table.iloc[::-1].to_csv(folder / "runs.csv", index=False, lineterminator="\r\n", encoding="utf-8-sig", **options)


def test_results_sorted_and_saved_by_a_spreadsheet(results):
    right = routelens.load_results(results).summary
    saved_again(results, sep=";")
    pd.testing.assert_frame_equal(routelens.load_results(results).summary, right)


def test_results_with_decimal_commas_or_a_changed_name_are_refused(results, capsys):
    clean = (results / "runs.csv").read_text()
    saved_again(results, sep=";", decimal=",")
    assert "write numbers like" in refusal(capsys, "figures", "--out", results)
    (results / "runs.csv").write_text(clean.replace(",0.4,", ",0.40,"))
    assert "matches no row" in refusal(capsys, "figures", "--out", results)


@pytest.mark.parametrize(("label", "how"), [("Total", "sum"), ("Summe", "sum"), ("", "sum"), ("Average", "mean")])
def test_a_total_row_added_in_a_spreadsheet_is_refused(results, capsys, label, how):
    table = pd.read_csv(results / "polarization.csv")
    table.loc[len(table)] = {"layer": label, **table.select_dtypes("number").agg(how).round(3)}
    table.to_csv(results / "polarization.csv", index=False)
    assert "looks like a total" in refusal(capsys, "figures", "--out", results)


def test_rows_that_only_resemble_a_total_are_kept():
    Path("a.csv").write_text("layer,iterations,entropy\nmean,1,1\nmean,2,1\ntotal,3,1\n")
    assert read_csv(Path("a.csv")).layer.tolist() == ["mean", "mean", "total"]


def test_a_damaged_results_folder_stops_no_other(results, capsys):
    Path("newer").mkdir()
    Path("newer/about.json").write_text(json.dumps({"format_version": 2}))
    assert "newer routelens" in refusal(capsys, "figures", "--out", ".")
    assert (results / "summary.pdf").exists()


def test_logits_given_as_activations():
    with pytest.raises(InputError, match="at least 0"):
        routelens.route(torch.randn(2, 3, 4, 16), "em", activations=-torch.ones(2, 3))
