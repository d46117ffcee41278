import tarfile

import pandas as pd
import pytest
from helpers import run_cli, shared

from routelens.parts.landmark_model import DEBIAN_COPY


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
    assert "on stand-in" in (tmp_path / "figures/faces-smoke-stand-in/table.md").read_text(encoding="utf-8")
    assert (tmp_path / "figures/faces-smoke-stand-in/face_pair.pdf").exists()
