import tarfile
from pathlib import Path

import pandas as pd
import pytest
from helpers import run_cli, shared

from routelens.data.sources import FoundData
from routelens.parts.landmark_model import DEBIAN_COPY
from routelens.studies.study import read_study
from routelens.training.schedules import Schedule
from routelens.training.setup import completed


@pytest.mark.skipif(not DEBIAN_COPY.exists(), reason="needs dlib's landmark model")
def test_the_face_studies_run_at_smoke_scale(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("faces", "animals"):
        with tarfile.open(shared(f"data/{name}/{name}.tar")) as archive:
            few = [member for member in archive if member.name.endswith("00.jpg")]
            archive.extractall(f"stand-in/{name}", few, filter="data")
    assert (
        run_cli("reproduce", "faces", "both-papers", "--scale", "smoke", "--data", "stand-in", "--device", "cpu") == 0
    )
    for name in ("faces", "both-papers"):
        assert pd.read_csv(f"figures/{name}-smoke-stand-in/runs.csv").auroc.between(0, 1).all()
    runs = pd.read_csv("figures/faces-smoke-stand-in/runs.csv")
    assert runs.template.nunique() == 1 and (runs.intact_length.notna() == runs.model.str.startswith("caps")).all()
    assert "on stand-in" in (tmp_path / "figures/faces-smoke-stand-in/table.md").read_text(encoding="utf-8")
    assert (tmp_path / "figures/faces-smoke-stand-in/face_pair.pdf").exists()


def test_the_quick_face_study_has_the_published_network_and_equal_steps():
    cells = read_study("faces").cells("quick")
    assert [(cell.model, cell.variant) for cell in cells[::3]] == [
        ("cnn1", "plain"),
        *(("caps2", variant) for variant in ("unreg", "equal", "ramp")),
    ]
    for cell in cells:
        settings = completed(cell.settings, FoundData(Path(), "folder", None))
        assert (settings.size, settings.steps, settings.batch_size) == (128, 2000, 64)
        assert Schedule(settings, 40).learning_rate(1999) == 0.0003
        assert cell.model == "cnn1" or (settings.loss, settings.class_gain) == ("softmax-margin", 1)
    assert [Schedule(settings, 40).entropy_weight(step) for step in (800, 1999)] == [0, 0.8]
    assert len(read_study("faces").cells("paper")) == 3 * 19
