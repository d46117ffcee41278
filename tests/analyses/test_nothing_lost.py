"""Work is never stale, and never lost unasked."""

import json
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from helpers import refusal, run_cli, sentence, untrained
from matplotlib.text import Text
from PIL import Image

import routelens
from routelens.data.sources import find_data
from routelens.routing import ROUTERS
from routelens.training.step import Stepper

ROUTER = """
import routelens

@routelens.register_router("sharp")
class Sharp(routelens.Router):
    def score(self, children, parents, logits):
        from constants import SHARPNESS

        return SHARPNESS * children.votes.agreement(parents.poses)
"""


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    Path("sharp.py").write_text(ROUTER)
    Path("constants.py").write_text("SHARPNESS = 0")
    yield
    ROUTERS.pop("sharp", None)
    sys.modules.pop("constants", None)


def study(*lines):
    settings = '[settings]\narch = "capsnet-small"\nseeds = 1\nsteps = 30\nrecord_every = 10\ntest = { limit = 100 }'
    Path("s.toml").write_text("\n".join(['data = "sample"', lines[0], settings, *lines[1:]]))
    assert run_cli("reproduce", "s.toml", "--plugin", "sharp.py", "--device", "cpu") == 0
    return pd.read_csv("figures/s-quick/runs.csv")


def test_a_study_sees_an_edit_to_what_its_plugin_imports():
    lines = 'metrics = ["entropy"]', '[models]\na = { router = "sharp", steps = 2 }'
    assert study(*lines).entropy.item() == pytest.approx(1)
    Path("constants.py").write_text("SHARPNESS = 100000")
    assert study(*lines).entropy.item() < 0.5


def test_best_accuracy_is_of_the_tests_own_images():
    runs = study(
        'metrics = ["accuracy", "best_accuracy"]', "[models]\na = {}", "[tests]\nup = {}\nturned = { rotate = 180 }"
    )
    up, turned = runs.itertuples()
    assert turned.accuracy <= turned.best_accuracy < up.accuracy - 15
    history = pd.read_csv(next(Path("runs").glob("*/ckpt.history.csv")))
    assert turned.best_accuracy == pytest.approx(100 * history.filter(like="accuracy/").max().item())


@pytest.mark.parametrize("edited", ["sharp.py", "constants.py", None])
def test_a_run_does_not_resume_under_an_edited_router(edited, monkeypatch, capsys):
    train = ["train", "--plugin", "sharp.py", "--router", "sharp", "--arch", "capsnet-small", "--steps", 2]
    train += ["--record-every", 1, "--validation", 0.01]
    update = Stepper.update
    with monkeypatch.context() as patch:
        patch.setattr(Stepper, "update", lambda self, step: update(self, step) if step == 0 else sys.exit(9))
        assert run_cli(*train) == 9
    if edited is None:
        assert run_cli(*train) == 0
        assert "Resuming at step 1" in capsys.readouterr().err
    else:
        Path(edited).write_text(Path(edited).read_text() + "\nEDITED = True")
        assert "differs in the code of its router" in refusal(capsys, *train)


def test_a_second_models_results_destroy_none(checkpoint, capsys):
    shutil.copy(checkpoint, "a.pt")
    shutil.copy(checkpoint, "b.pt")
    for model in ("a.pt", "a.pt", "b.pt"):
        assert run_cli("measures", "--model", model, "--limit", 4, *["--per-link"] * (model == "a.pt")) == 0
    assert capsys.readouterr().err.count("Moved the earlier results to results/earlier/1") == 1
    for folder, model, count in [("results/earlier/1", "a.pt", 3), ("results", "b.pt", 2)]:
        tables = [pd.read_csv(path) for path in Path(folder).glob("*.csv")]
        assert [(*set(each.model), *set(each.data)) for each in tables] == [(model, "sample, test")] * count
        assert Path(folder, "measures.png").exists()
    assert run_cli("measures", "--model", "a.pt", "--limit", 4, "--overwrite") == 0
    assert [path.name for path in Path("results/earlier").iterdir()] == ["1"]


def test_a_list_of_earlier_files_cannot_lead_out_of_its_folder(checkpoint):
    Path("results").mkdir()
    Path("results/.evaluation.files").write_text(json.dumps(["../sharp.py", str(Path("constants.py").absolute())]))
    assert run_cli("evaluate", "--model", checkpoint, "--limit", 4, "--overwrite") == 0
    assert Path("sharp.py").exists() and Path("constants.py").exists()


def test_a_report_leaves_no_stale_file_and_derives_each_images_own_class(checkpoint, monkeypatch):
    monkeypatch.setattr(routelens.Result, "has_figure", False)
    shutil.copy(checkpoint, "other.pt")
    options = ["--limit", 4, "--iters", 2]
    assert run_cli("report", "--model", checkpoint, "other.pt", *options) == 0
    data = routelens.load_data("sample")
    for name in ("Trouser", "Sneaker"):
        Image.fromarray(data.images[data.labels == data.classes.index(name)][0, 0]).save(f"{name}.png")
    assert run_cli("report", "--model", checkpoint, *options, "--image", "Trouser.png", "--image", "Sneaker.png") == 0
    assert not [*Path("results").glob("model*"), *Path("results").glob("comparison*")]
    assert Path("results/earlier/1/model2/entropy.csv").exists()
    trees = json.loads(Path("results/parse_tree.json").read_text())
    assert [tree["class"] for tree in trees] == [tree["predicted"] for tree in trees]
    assert trees[0]["class"] != trees[1]["class"]


def test_a_table_with_decimal_commas_is_refused(checkpoint, capsys):
    model, batches = routelens.load(checkpoint), routelens.Batches(routelens.load_data("sample"), rows=range(7))
    for name, result in routelens.analyze(model, batches, ["entropy", "polarization", "agreement"], "1..2").items():
        Path(name).mkdir()
        Path(name, "about.json").write_text('{"format_version": 1, "caption": ""}')
        result.table.to_csv(Path(name, f"{name}.csv"), sep=";", decimal=",", index=False)
        assert "write numbers like 1234.5" in refusal(capsys, "figures", "--out", name)


def test_a_checkpoint_of_a_named_set_holds_no_path_and_still_finds_it(tmp_path):
    shutil.copytree(find_data("sample").path, "private/mnist")
    options = [
        "--arch",
        "capsnet-small",
        "--data",
        "mnist",
        "--data-dir",
        "private",
        "--steps",
        1,
        "--validation",
        0.01,
    ]
    assert run_cli("train", *options, "--out", "first.pt") == 0
    assert run_cli("train", *options, "--init-from", tmp_path / "first.pt") == 0
    assert tmp_path.name not in str(routelens.load("ckpt.pt").info)
    assert run_cli("evaluate", "--model", "ckpt.pt", "--split", "validation") == 0


@pytest.mark.parametrize("name", ["entropy", "polarization", "agreement", "measures", "mean_tree"])
@pytest.mark.parametrize("column", ["model", "seed", None])
def test_each_of_several_stacked_tables_is_drawn(name, column):
    batch = torch.rand(3, 1, 18, 18), torch.arange(3)
    tables = [getattr(routelens, name)(untrained("capsnet-small", size=18), batch, "1..2") for _ in range(2)]
    values = {"model": ["a.pt", "b.pt"], "seed": [4, 5], None: [None, None]}[column]
    stacked = pd.concat(
        each.assign(**{column: value} if column else {}) for each, value in zip(tables, values, strict=True)
    )
    plot = getattr(routelens, f"plot_{name}")
    figure, alone = plot(stacked), plot(tables[0])
    titles = {"model": ["a.pt", "b.pt"], "seed": ["seed 4", "seed 5"], None: ["table 1", "table 2"]}[column]
    assert set(titles) <= {text.get_text() for text in figure.findobj(Text)}
    assert len(figure.axes) == 2 * len(alone.axes)


def test_the_polarization_sentence_speaks_of_every_layer():
    sharp, flat = torch.eye(4)[None], torch.full((1, 4, 4), 0.25)
    table = routelens.polarization(
        {"first": routelens.LayerTrace([flat, sharp]), "last": routelens.LayerTrace([flat] * 2)}
    )
    assert "75.0% and 25.0% in 'first'; 0.0% and 0.0% in 'last'" in sentence("polarization", table)
