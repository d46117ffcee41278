import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from helpers import refusal, run_cli
from hypothesis import given, strategies as st

from routelens import InputError
from routelens.csv_files import write_csv
from routelens.iterations import parse_counts
from routelens.routing import ROUTERS

COLUMNS = {
    "polarization": {"layer", "iterations", "bin_low", "bin_high", "count"},
    "entropy": {"layer", "iterations", "entropy", "information", "entropy_sum"},
    "agreement": {"both", "initial_only", "link_only", "neither"},
}
PLUGIN = """
import routelens

@routelens.register_router("sharp")
class Sharp(routelens.Router):
    sharpness: float = 500.0

    def score(self, children, parents, logits):
        return self.sharpness * children.votes.agreement(parents.poses)
"""


def test_help_gives_each_command_a_whole_description(capsys):
    assert run_cli("--help") == 0
    commands = " ".join(capsys.readouterr().out.partition("Commands:")[2].split())
    assert "Replace the links, and measure what changes." in commands and "..." not in commands


def test_help_imports_nothing_heavy():
    code = "import sys, routelens.cli; print({'torch', 'numpy', 'pandas', 'matplotlib'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_training_and_swap_parts_need_none_of_the_packages_that_gpu_images_lack(tmp_path):
    blocked = "import sys; sys.modules.update(dict.fromkeys(['dlib', 'pooch', 'submitit', 'cv2', 'triton']))"
    train = f"routelens.train({str(tmp_path / 'm.pt')!r}, arch='capsnet-small', steps=1, device='cpu')"
    swap = "del sys.modules['cv2']; routelens.swap_parts_in_folder"
    subprocess.run([sys.executable, "-c", f"{blocked}; import routelens; {train}; {swap}"], check=True)
    assert (tmp_path / "m.pt").exists()


@pytest.mark.parametrize("name", COLUMNS)
@pytest.mark.parametrize("iters", [[], ["--iters", "2,5"]])
def test_an_analysis_needs_only_the_checkpoint(name, iters, checkpoint, tmp_path, capsys):
    assert run_cli(name, "--model", checkpoint, "--limit", 30, "--out", tmp_path, "--json", *iters) == 0
    printed, table = json.loads(capsys.readouterr().out), pd.read_csv(tmp_path / f"{name}.csv")
    assert COLUMNS[name] <= set(table)
    assert [row["iterations"] for row in printed] == table.iterations.unique().tolist()
    assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / f"{name}.pdf").read_bytes().startswith(b"%PDF")
    if name == "polarization":
        assert set(table.groupby("iterations")["count"].sum()) == {30 * 288 * 10}


def test_evaluate_under_other_conditions(checkpoint, tmp_path):
    def accuracy(*flags):
        assert run_cli("evaluate", "--model", checkpoint, "--out", tmp_path, *flags) == 0
        return pd.read_csv(tmp_path / "evaluation.csv").accuracy.item()

    assert accuracy() == pd.read_csv(checkpoint.with_suffix(".history.csv")).accuracy.item()
    assert accuracy("--router", "uniform") == accuracy("--iters", 1)
    assert accuracy("--rotate", 180) < accuracy() - 0.2
    assert accuracy("--shift", 8) < accuracy() - 0.2


def test_a_plugins_router_trains_and_is_analysed(tmp_path, capsys):
    (tmp_path / "sharp.py").write_text(PLUGIN)
    plugin, model = ["--plugin", tmp_path / "sharp.py"], tmp_path / "m.pt"
    analyse = ["entropy", "--model", model, "--limit", 20, "--out", tmp_path]
    try:
        train = ["--arch", "capsnet-small", "--steps", 20, "--router", "sharp", "--router-option", "sharpness=0"]
        assert run_cli("train", *plugin, *train, "--out", model) == 0
        del ROUTERS["sharp"]
        assert "--plugin" in refusal(capsys, *analyse)
        assert run_cli(*analyse, *plugin) == 0
    finally:
        ROUTERS.pop("sharp", None)
    assert pd.read_csv(tmp_path / "entropy.csv").entropy.item() == pytest.approx(1, abs=1e-6)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--iters", "10..1"], "runs backwards"),
        (["--iters", "1..999999999"], "from 1 to 1000"),
        (["--device", "cuda:99"], "no GPU"),
        (["--data", "mnsit"], "did you mean 'mnist'"),
        (["--data", "wide.npz"], "[batch, 1, 28, 28], but these have shape"),
        (["--split", "validation"], "no validation split"),
        (["--limit", "0"], "--limit"),
        (["--out", "wide.npz"], "is a file"),
    ],
)
def test_bad_input_gets_one_line(flags, message, checkpoint, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.savez("wide.npz", images=np.zeros((10, 30, 40), np.uint8), labels=np.arange(10))
    assert message in refusal(capsys, "polarization", "--model", checkpoint, *flags)


def test_the_validation_split_is_refused_once_the_data_has_changed(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    images, labels = np.random.RandomState(0).rand(20, 20, 20), np.arange(20) % 2
    np.savez("d.npz", images=images, labels=labels)
    assert run_cli("train", "--arch", "capsnet-small", "--data", "d.npz", "--validation", 0.25, "--steps", 1) == 0
    evaluate = ["evaluate", "--model", "ckpt.pt", "--split", "validation"]
    assert run_cli(*evaluate) == 0
    np.savez("d.npz", images=images[::-1], labels=labels[::-1])
    capsys.readouterr()
    assert run_cli(*evaluate) == 2
    assert "not what the model trained on" in capsys.readouterr().err


def test_iteration_counts():
    assert parse_counts(" 10, 2..4 ,3") == [2, 3, 4, 10]


@given(st.text("0123456789.,- e٣", max_size=12))
def test_any_text_gives_sound_counts_or_a_refusal(text):
    try:
        counts = parse_counts(text)
    except InputError:
        return
    assert counts == sorted(set(counts)) and 1 <= counts[0] <= counts[-1] <= 1000


def test_names_in_a_csv_never_become_formulas(tmp_path):
    write_csv(pd.DataFrame({"layer": ["=1+1", "a"], "value": [-1, 2]}), tmp_path / "t.csv")
    assert (tmp_path / "t.csv").read_text() == "layer,value\n'=1+1,-1\na,2\n"


def test_a_file_that_a_plugin_leaves_open_is_written_when_the_process_ends(tmp_path):
    (tmp_path / "plugin.py").write_text("class Log:\n    file = open('log', 'wb')\n    file.write(b'kept')")
    arguments = [sys.executable, "-m", "routelens", "no-such-analysis", "--plugin", "plugin.py"]
    subprocess.run(arguments, cwd=tmp_path, capture_output=True)
    assert (tmp_path / "log").read_bytes() == b"kept"
