"""Files as format version 1 wrote them, and the numbers that they gave then. Never write them again."""

import shutil
from pathlib import Path

import pytest
from helpers import run_cli

import routelens

VERSION_1 = Path(__file__).with_name("version1")
SCORES = [0.041641, 0.012306, 0.114750, 0.045139, -0.156293, 0.229616, -0.010219, 0.174231, -0.093675, 0.212682]


def test_a_checkpoint():
    model, batches = routelens.load(VERSION_1 / "ckpt.pt"), routelens.Batches(routelens.load_data("sample"))
    images, _ = next(iter(batches))
    assert model(images)[0].tolist() == pytest.approx(SCORES, abs=1e-5)
    assert routelens.entropy(model, batches).entropy.tolist() == pytest.approx([0.891182, 0.924053, 0.843641], abs=1e-5)
    assert (model.info["history"][-1]["accuracy"], model.task.classes[9]) == (0.29, "Ankle boot")


def test_a_checkpoint_finds_its_data(tmp_path, capsys):
    assert run_cli("evaluate", "--model", VERSION_1 / "ckpt.pt", "--out", tmp_path) == 0
    assert "0.2900" in capsys.readouterr().out


def test_a_trace():
    """Dynamic routing of one input with the votes (2, 1)."""
    [stored] = trace = routelens.load_trace(VERSION_1 / "trace.npz")
    assert stored.trace["layer"].couplings[:, 0, 0, 0].tolist() == pytest.approx([0.5, 0.69, 0.8833], abs=1e-4)
    assert routelens.agreement(trace).both.tolist() == [1.0]


def test_a_results_folder(tmp_path):
    folder = shutil.copytree(VERSION_1 / "results", tmp_path / "results")
    assert run_cli("figures", "--out", folder) == 0
    assert (folder / "table.md").read_text("utf-8") == (VERSION_1 / "table.md").read_text("utf-8")
    assert {path.name for path in folder.glob("*.pdf")} == {"summary.pdf", "polarization.pdf"}
