"""benchmarks/on_gpu.py at a tiny size on the CPU, without the packages that GPU images lack."""

import io
import shutil
import sys
import tarfile
import time
from importlib import import_module
from pathlib import Path
from zipfile import ZipFile

import pandas as pd
import pytest
import torch
from helpers import shared

from routelens.parts.landmark_model import DEBIAN_COPY
from routelens.studies import executors

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the script needs process groups")
STUDY = """
data = "photos"
metrics = ["accuracy", "auroc"]
[models]
cnn = {{ arch = "cnn1", size = 16, steps = 1, batch_size = 4, seeds = {seeds} }}
"""


@pytest.fixture
def on_gpu(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OUT", "out")
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    return import_module("on_gpu")


@pytest.fixture
def borrow(on_gpu, tmp_path, monkeypatch):
    """Runs a part, in processes that cannot import those packages."""
    (tmp_path / "lacking").mkdir()
    blocking = "import sys; sys.modules.update(dict.fromkeys(['dlib', 'pooch', 'submitit']))"
    (tmp_path / "lacking/sitecustomize.py").write_text(blocking)

    def run(command):
        with monkeypatch.context() as patch:
            patch.setenv("PYTHONPATH", str(tmp_path / "lacking"))
            return on_gpu.main([*command.split(), "--device", "cpu"])

    return run


def test_the_tests_run(borrow):
    assert borrow("tests --workers 0 -k test_a_nan_shows_and_stays_at_its_position[llvm]") == 0
    assert " 1 passed" in Path("out/tests.log").read_text()


def test_a_speed_table_is_written(borrow):
    assert borrow("speed routing --batch 1 --rounds 1 --no-compile") == 0
    assert len(pd.read_csv("out/speed-chosen.csv")) > 1


@pytest.mark.skipif(not DEBIAN_COPY.exists(), reason="needs dlib's landmark model")
def test_a_bare_machine_goes_on_with_the_next_seed_of_the_face_study(on_gpu, borrow, monkeypatch, caplog):
    def quickly(command):
        """In this process, which has made the slow imports."""
        caplog.set_level("INFO", "routelens")  # a job changes that, and the number of threads
        monkeypatch.setattr(torch, "set_num_threads", lambda threads: None)
        monkeypatch.setattr(executors, "run_locally", lambda jobs, devices: (job() or job for job in jobs))
        return on_gpu.main([*command.split(), "--device", "cpu", "--unlimited"])

    for name in ("faces", "animals"):
        with tarfile.open(shared(f"data/{name}/{name}.tar")) as archive:
            archive.extractall(f"photos/{name}", [each for each in archive if "00.jpg" in each.name], filter="data")
    assert on_gpu.main(["pack", "photos"]) == 0
    shutil.rmtree("photos")
    for seeds, run in [(1, quickly), (2, borrow)]:
        Path("tiny.toml").write_text(STUDY.format(seeds=seeds))
        assert run("faces --study tiny.toml") == 0
        assert len(list(Path("runs").glob("*/ckpt.pt"))) == 1
        with ZipFile("out/faces.zip") as archive:
            runs = pd.read_csv(io.BytesIO(archive.read("results/tiny-quick/runs.csv")))
        assert runs.seed.tolist() == [*range(seeds)] and runs.auroc.between(0, 1).all()
        shutil.move("out/faces.zip", "gpu-pack/faces.zip")
        shutil.rmtree("runs")


def test_the_time_limit_keeps_what_was_written_and_leaves_no_process(on_gpu, monkeypatch):
    """The process that is started by the job ignores an interrupt, and would write after the limit."""
    monkeypatch.setattr(on_gpu, "GRACE_SECONDS", 0.1)
    job = "import os; print('begun'); os.system('trap \"\" INT; while :; do echo >>beats; sleep 0.05; done')"
    assert not on_gpu.run_until(time.monotonic() + 3, ["-c", job], Path("log"))
    assert Path("log").read_text().split() == ["begun", "Stopped", "at", "the", "time", "limit."]
    time.sleep(0.1)
    beats = Path("beats").read_text()
    time.sleep(0.3)
    assert Path("beats").read_text() == beats != ""


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("faces", "there is no pack at gpu-pack"),
        ("pack", "pack takes one folder"),
        ("pack nowhere", "not a folder of faces"),
        ("pack photos --pack photos/pack", "lies among the photos"),
        ("pack photos", "give fewer photos"),
        pytest.param("speed", "there is no GPU", marks=pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU")),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(command, message, on_gpu, capsys):
    for name in ("faces", "animals"):
        Path("photos", name).mkdir(parents=True)
        with Path("photos", name, "large.png").open("wb") as file:
            file.truncate(20_000_000)
    with pytest.raises(SystemExit, match="2"):
        on_gpu.main(command.split())
    assert message in capsys.readouterr().err and [each.name for each in Path().iterdir()] == ["photos"]
