import json
import multiprocessing
import shutil
import threading
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import refusal, run_cli
from scipy.stats import ttest_rel

import routelens
from routelens.studies import runs as run_digests
from routelens.studies.metrics import FACE_METRICS
from routelens.studies.planning import Planner
from routelens.studies.study import bundled_folder, bundled_studies, read_study
from routelens.studies.summary import differences, summarise
from routelens.studies.tables import latex, markdown

STUDY = """
title = "A trial"
data = "{data}"
metrics = ["accuracy", "entropy"]

[settings]
arch = "capsnet-small"
steps = {steps}
seeds = 2
test = {{ limit = 50 }}

[models]
small = {{}}

[variants]
routed = {{}}
"routed, tested uniform" = {{ test = {{ links = "uniform" }} }}
{more}
"""


def write_study(folder, name="trial", data="sample", steps=3, more=""):
    (folder / f"{name}.toml").write_text(STUDY.format(data=data, steps=steps, more=more), encoding="utf-8")
    return f"{name}.toml"


def reproduce(*args):
    return run_cli("reproduce", *args, "--device", "cpu", "--workers", 1)


def checkpoints(folder):
    return {path: path.stat().st_mtime_ns for path in folder.glob("runs/*/ckpt.pt")}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_every_published_number_has_its_row():
    published = pd.read_csv(bundled_folder() / "published.csv", keep_default_na=False, dtype=str)
    for name, numbers in published.groupby("study"):
        study = read_study(name)
        assert study.published == name
        rows = {(cell.model, cell.variant, cell.test_name) for cell in study.cells("paper")}
        assert set(map(tuple, numbers[["model", "variant", "test"]].values)) <= rows
        assert set(numbers.metric) <= set(study.metrics)


def test_the_paper_scale_has_the_published_settings():
    cells = {(c.model, c.variant, c.settings["seed"]): c.settings for c in read_study("entropy-cifar10").cells("paper")}
    wanted = {"arch": "caps2", "epochs": 300, "weight_decay": 4e-4, "entropy_mix": "add", "entropy_reduction": "sum"}
    assert wanted.items() <= cells["caps2", "sch2", 2].items()
    assert "steps" not in cells["caps2", "sch2", 2]


@pytest.mark.parametrize(
    "name", [name for name in bundled_studies() if not FACE_METRICS & set(read_study(name).metrics)]
)
def test_every_study_runs_at_smoke_scale(name, tmp_path):
    assert reproduce(name, "--scale", "smoke") == 0
    runs = pd.read_csv(tmp_path / f"figures/{name}-smoke/runs.csv")
    assert len(runs) == len(read_study(name).cells("smoke")) and runs.accuracy.between(0, 100).all()
    assert "best_accuracy" not in runs or (runs.best_accuracy >= runs.accuracy).all()
    table = (tmp_path / f"figures/{name}-smoke/table.md").read_text(encoding="utf-8")
    assert ("Not the published setting" in table) == bool(read_study(name).images)


def test_runs_are_shared_and_repeated_only_when_they_change(tmp_path):
    sample = routelens.load_data("sample")
    np.savez("d.npz", images=sample.images, labels=sample.labels)
    assert reproduce(write_study(tmp_path, data="d.npz")) == 0
    first = checkpoints(tmp_path)
    assert len(first) == 2  # two seeds; the variants differ only in their test
    runs = pd.read_csv("figures/trial-quick/runs.csv")
    assert runs.entropy[runs.variant != "routed"].tolist() == pytest.approx([1, 1])

    shutil.copy("d.npz", "moved.npz")
    assert reproduce(write_study(tmp_path, "other", data="moved.npz", more="same = { iters = 3 }")) == 0
    assert checkpoints(tmp_path) == first

    np.savez("d.npz", images=sample.images[..., ::-1], labels=sample.labels)
    assert reproduce("trial.toml") == 0
    assert len(checkpoints(tmp_path)) == 4


def test_a_failed_run_stops_no_other_and_figures_come_back(tmp_path):
    assert reproduce(write_study(tmp_path, more="wrong = { size = 4 }\nidle = { lr = 0, seeds = 1 }")) == 1
    folder = tmp_path / "figures/trial-quick"
    statuses = pd.read_csv(folder / "runs.csv").groupby("variant").status.agg(list)
    assert (statuses["wrong"], statuses["idle"]) == (["failed"] * 2, ["collapsed"])
    assert "failed" not in statuses["routed"]

    drawings = {path: path.read_bytes() for path in folder.iterdir() if path.suffix not in (".csv", ".json")}
    assert len(drawings) == 4
    shutil.rmtree("runs")
    for path in drawings:
        path.unlink()
    assert run_cli("figures") == 0
    assert {path: path.read_bytes() for path in drawings} == drawings


def test_a_killed_worker_is_replaced(tmp_path, capsys):
    def kill_the_first_worker():
        while not list(tmp_path.glob("runs/*/ckpt.partial.pt")):
            time.sleep(0.01)
        multiprocessing.active_children()[0].kill()

    threading.Thread(target=kill_the_first_worker, daemon=True).start()
    assert reproduce(write_study(tmp_path, steps=30)) == 0
    assert "lost its worker" in capsys.readouterr().err


def test_missing_licensed_data_is_explained_and_the_rest_goes_on(tmp_path, capsys):
    assert reproduce("faces", write_study(tmp_path)) == 0
    assert "MORPH is licensed" in capsys.readouterr().err
    table = (tmp_path / "figures/faces-quick/table.md").read_text(encoding="utf-8")
    assert "not run" in table and "99.99 ± 0.01" in table


def test_a_dry_run_lists_runs_and_writes_nothing(tmp_path, capsys):
    assert reproduce(write_study(tmp_path, steps=10_000), "--dry-run") == 0
    assert "2 of 2 runs are unfinished" in capsys.readouterr().out
    assert [path.name for path in tmp_path.iterdir()] == ["trial.toml"]


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("x = { epocs = 1 }", "did you mean 'epochs'"),
        ("x = { test = { rotation = 1 } }", "did you mean 'rotate'"),
        ("x = { seeds = 1000000000 }", "over 10,000 cells"),
        ("x = { test = { iters = 0 } }", "iters must be from 1"),
        ("x = { test = { limit = 0 } }", "at least 1"),
        ("[models.other]\nvariants = 3", "list of names"),
        ("lr0.1 = { lr = 0.1 }", "needs quotes"),
        ('x = { baseline = "routed" }', "at the top"),
        ("x = { seed_s = 2 }", "did you mean 'seeds'"),
        ("x = 3", "must be a table"),
        ("[variant]", "did you mean 'variants'"),
    ],
)
def test_bad_studies(more, message, tmp_path, capsys):
    assert message in refusal(capsys, "reproduce", write_study(tmp_path, more=more))


def test_tables_give_mean_spread_and_counts_and_keep_names_as_text():
    name = r"a_b|<i>\input{x}"
    runs = pd.DataFrame(
        {
            "model": name,
            "variant": "",
            "test": "",
            "status": ["done", "collapsed", "failed"],
            "accuracy": [90, 10, None],
        }
    )
    about = json.loads('{"title": "100%", "caption": "c", "metrics": {"accuracy": "accuracy (%)"}, "published": []}')
    about["rows"] = [[name, "", ""]]
    summary = summarise(runs, about)
    assert r"| a\_b\|\<i\>\\input{x} | 2 | 1 | 1 | 50.00 ± 56.57 |" in markdown(summary, about)
    assert r"a\_b$|$$<$i$>$\textbackslash{}input\{x\} & 2 & 1 & 1 & 50.00 $\pm$ 56.57" in latex(
        summary, about, None, "a"
    )
    assert r"\caption{100\%." in latex(summary, about, None, "a")


def test_differences_from_a_baseline_are_a_paired_t_interval():
    ours, theirs = [90.0, 80.5, 71.0], [89.0, 80.0, 69.0]
    runs = pd.DataFrame(
        {"model": "m", "variant": ["ours"] * 3 + ["base"] * 4, "test": "", "seed": [0, 1, 2, 3, 2, 1, 0]}
    ).assign(accuracy=[*ours, 5.0, *theirs[::-1]])
    about = {"baseline": "base", "rows": [["m", "ours", ""], ["m", "base", ""]], "metrics": {"accuracy": ""}}
    [line] = differences(runs, about).itertuples()
    assert (line.variant, line.seeds, line.difference) == ("ours", 3, pytest.approx(3.5 / 3))
    assert (line.low, line.high) == pytest.approx(tuple(ttest_rel(ours, theirs).confidence_interval()))


def test_flips_and_overconfidence_against_a_baseline(tmp_path, capsys):
    study = STUDY.format(data="sample", steps=20, more="").replace('"entropy"]', '"flipped", "overconfidence"]')
    Path("trial.toml").write_text('baseline = "routed"' + study.replace("{ limit = 50 }", "{}"))
    assert reproduce("trial.toml") == 0
    assert "Each row less routed" in capsys.readouterr().out
    results = routelens.load_results("figures/trial-quick")
    routed, uniform = results.runs[results.runs.seed == 0].itertuples()
    model, sample = routelens.load(f"runs/{routed.run}/ckpt.pt"), routelens.load_data("sample")
    lengths = model(torch.from_numpy(sample.images))
    with routelens.rerouted(model, links="uniform"):
        flipped = model(torch.from_numpy(sample.images)).argmax(-1) != lengths.argmax(-1)
    assert (routed.flipped, uniform.flipped) == pytest.approx((0, 100 * flipped.double().mean().item()))
    assert routed.overconfidence == pytest.approx(100 * lengths.amax(-1).mean().item() - routed.accuracy, abs=1e-3)
    assert results.differences.metric.tolist() == ["accuracy", "flipped", "overconfidence"]


def test_a_change_of_code_is_a_change_of_run(tmp_path, monkeypatch):
    package = shutil.copytree(run_digests.PACKAGE, tmp_path / "copy", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(run_digests, "PACKAGE", package)
    study = read_study(write_study(tmp_path))

    def keys_after_editing(name):
        (package / name).write_text("edited = True")
        run_digests._file_digest.cache_clear()
        _, run, measurement = Planner(run_digests.Runs(tmp_path), "quick").plan(study).rows[0]
        return run.folder.name, measurement.key

    first = keys_after_editing("drawing.py")
    assert keys_after_editing("routing/routers/new.py") == first
    measured = keys_after_editing("analyses/entropy.py")
    assert measured[0] == first[0] and measured[1] != first[1]
    assert keys_after_editing("training/losses.py")[0] != first[0]
    assert run_digests.Runs(tmp_path).router_code("dynamic") != run_digests.Runs(tmp_path).router_code("attention")


def test_results_on_other_data_get_their_own_folder_and_old_figures_go(tmp_path):
    sample = routelens.load_data("sample")
    np.savez("d.npz", images=sample.images, labels=sample.labels)
    study = Path(write_study(tmp_path))
    plain = study.read_text().replace("seeds = 2", "seeds = 1")
    study.write_text('figures = ["polarization"]' + plain)
    assert reproduce(study, "--data", "d.npz") == 0
    assert len(list(Path("figures/trial-quick-d.npz").glob("polarization.*"))) == 3
    study.write_text(plain)
    assert reproduce(study, "--data", "d.npz") == 0
    assert not list(Path("figures").rglob("polarization.*"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--runs", "a\ntouch b"], "Slurm cannot use a path"), (["--slurm-option", "time=04:00:00"], "whole minutes")],
)
def test_what_slurm_would_misread_is_refused(flags, message, tmp_path, capsys):
    assert run_cli("reproduce", write_study(tmp_path), "--slurm", *flags) == 2
    assert message in capsys.readouterr().err


def test_another_test_limit_trains_nothing_and_damaged_files_are_made_again(tmp_path):
    study = Path(write_study(tmp_path))
    assert reproduce(study) == 0
    trained = checkpoints(tmp_path)
    study.write_text(study.read_text().replace("limit = 50", "limit = 60"))
    assert reproduce(study) == 0
    assert checkpoints(tmp_path) == trained

    right = Path("figures/trial-quick/runs.csv").read_text()
    for path in next(iter(trained)).parent.glob("[!.]*"):
        path.write_bytes(path.read_bytes()[:20])
    assert reproduce(study) == 0
    assert Path("figures/trial-quick/runs.csv").read_text() == right


@pytest.mark.parametrize("name", bundled_studies())
@pytest.mark.parametrize("scale", ["quick", "paper"])
def test_a_scale_makes_no_two_rows_alike(name, scale):
    cells = read_study(name).cells(scale)
    assert len({repr((sorted(cell.settings.items()), cell.test, cell.pretrain)) for cell in cells}) == len(cells)


def test_what_a_variant_states_outlasts_the_scale(tmp_path):
    more = 'long = { epochs = 9, lr = 0.5 }\nnamed = { preset = "p2" }\n[settings.quick]\nsteps = 5\nlr = 0.2'
    settings = {cell.variant: cell.settings for cell in read_study(write_study(tmp_path, more=more)).cells("quick")}
    assert [(settings[name].get("steps"), settings[name]["lr"]) for name in ("long", "named")] == [
        (None, 0.5),
        (5, 0.2),
    ]
