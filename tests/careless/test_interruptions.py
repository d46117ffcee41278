"""Ctrl-C, a full disk, too little memory, and two runs at once."""

import errno
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pandas as pd
import pytest
from helpers import refusal, run_cli

from routelens.files import replacing, sole_writer

STUDY = """
data = "sample"
settings = { arch = "capsnet-small", steps = 60, batch_size = 8, record_every = 5, seeds = 2, test = { limit = 20 } }
models = { small = {} }
"""
REPRODUCE = [sys.executable, "-m", "routelens", "reproduce", "trial.toml", "--device", "cpu", "--workers", "1"]
TRAIN = ["train", "--arch", "capsnet-small", "--steps", 1, "--device", "cpu"]

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's signals and limits")


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("trial.toml").write_text(STUDY)


def names_in(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def started(*more):
    return subprocess.Popen(
        [*REPRODUCE, *more],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's background job ignores it
    )


def wait_for_training(process):
    while not list(Path().glob("runs/*/ckpt.partial.history.csv")):
        assert process.poll() is None
        time.sleep(0.01)


def test_ctrl_c_stops_a_study_and_two_at_once_finish_it():
    with started() as process:
        wait_for_training(process)
        os.killpg(process.pid, signal.SIGINT)
        said = process.communicate()[1]
    assert (process.returncode, said.split()[-2:]) == (130, ["error:", "interrupted"]) and "Traceback" not in said
    assert not list(Path().glob("runs/*/ckpt.pt")) + list(Path().glob("runs/*/failure.txt"))

    with started("--out", "one") as one, started("--out", "other") as other:
        said = one.communicate()[1] + other.communicate()[1]
    assert (one.returncode, other.returncode) == (0, 0), said
    assert Path("one/trial-quick/runs.csv").read_text() == Path("other/trial-quick/runs.csv").read_text()
    assert pd.read_csv("one/trial-quick/runs.csv").steps.tolist() == [60, 60]


def test_the_workers_of_a_killed_study_end_with_it():
    Path("trial.toml").write_text(STUDY.replace("steps = 60", "steps = 100000"))
    with started() as process:
        wait_for_training(process)
        process.kill()
        try:
            process.communicate(timeout=60)  # returns once no process holds its standard error
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert not list(Path().glob("runs/*/failure.txt"))


def test_a_full_disk_names_the_file_and_leaves_the_old_one(capsys):
    import resource

    Path("m.pt").write_text("the old one")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, before[1]))
    try:
        assert run_cli(*TRAIN, "--out", "m.pt", "--overwrite") == 1
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert capsys.readouterr().err.endswith(f"error: m.partial.pt: {os.strerror(errno.EFBIG)}\n")
    assert names_in(".") == ["m.pt", "trial.toml"] and Path("m.pt").read_text() == "the old one"


def test_a_folder_that_cannot_be_written_is_named_and_no_hidden_file_is():
    with pytest.raises(OSError, match=r"'/proc/table\.csv'"), replacing(Path("/proc/table.csv")):
        pass


def test_what_a_killed_save_left_is_cleared():
    Path(".m.partial.pt.0123abcd.tmp").touch()
    assert run_cli(*TRAIN, "--out", "m.pt") == 0
    assert names_in(".") == ["m.history.csv", "m.history.pdf", "m.history.png", "m.pt", "trial.toml"]


def test_two_analyses_of_one_kind_cannot_share_a_folder(checkpoint, capsys):
    with sole_writer(Path("results/entropy")):
        assert "another run is writing" in refusal(capsys, "entropy", "--model", checkpoint)
        assert run_cli("evaluate", "--model", checkpoint, "--limit", 1) == 0
    assert names_in("results") == [".evaluation.files", "evaluation.csv"]


def test_a_job_too_large_for_memory(monkeypatch, capsys):
    import torch

    monkeypatch.setattr("routelens.training.step.total_loss", lambda *given: torch.empty(2**60, dtype=torch.uint8))
    assert run_cli(*TRAIN) == 1
    assert capsys.readouterr().err.splitlines()[-1].startswith("error: out of memory")
