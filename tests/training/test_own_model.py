"""A user's own model in `train` and in a study."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
import two_layers
from helpers import refusal, run_cli

import routelens
from routelens.training.step import Stepper

SHORT = {"arch": "net.py:Net", "steps": 4, "batch_size": 8, "record_limit": 8, "validation": 0.01, "lr": 0.01}
STUDY = """
data = "sample"
baseline = "uniform"
metrics = ["accuracy", "entropy", "entropy.entropy/wholes"]
figures = ["training"]
settings = { arch = "net.py:Net", steps = 6, lr = 0.02, batch_size = 8, seeds = 2, validation = 0.01 }
models = { routed = { model_arg = { iterations = 2 } }, uniform = { links = "uniform" } }
tests = { as-trained = {}, one-step = { iters = 1 } }
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(two_layers.__file__, "net.py")


def test_it_learns_and_its_checkpoint_holds_plain_weights_and_no_code(tmp_path, capsys):
    train = ["train", "--arch", "net.py:Net", "--model-arg", "iterations=2", "--steps", 100, "--lr", 0.005]
    assert run_cli(*train) == 0
    saved = torch.load("ckpt.pt", weights_only=True)
    assert str(tmp_path).encode() not in Path("ckpt.pt").read_bytes()
    bare, data = two_layers.Net(iterations=2), routelens.load_data("sample")
    bare.load_state_dict(saved["weights"])
    accuracy = routelens.evaluate(bare, data).accuracy.item()
    assert accuracy == saved["info"]["history"][-1]["accuracy"] > 0.5
    for arch in (two_layers.Net, "net.py:Net"):
        pd.testing.assert_frame_equal(
            routelens.entropy(routelens.load("ckpt.pt", arch=arch), data), routelens.entropy(bare, data)
        )
    assert run_cli("evaluate", "--model", "net.py:Net", "--weights", "ckpt.pt") == 0
    assert pd.read_csv("results/evaluation.csv").accuracy.item() == pytest.approx(accuracy)
    Path("net.py").write_text("raise SystemExit('it ran')")
    assert "give --model net.py:Net --weights ckpt.pt" in refusal(capsys, "evaluate", "--model", "ckpt.pt")


def test_uniform_links_train_as_one_iteration_does_and_stay_uniform():
    uniform = routelens.train("uniform.pt", links="uniform", **SHORT)
    one_step = routelens.train("one.pt", model_arg={"iterations": 1}, **SHORT)
    torch.testing.assert_close(uniform.state_dict(), one_step.state_dict(), atol=1e-3, rtol=0)
    loaded, images = routelens.load("uniform.pt", arch="net.py:Net"), torch.rand(4, 1, 28, 28)
    assert routelens.entropy(loaded, images).entropy.tolist() == pytest.approx([1, 1], abs=1e-6)
    with routelens.editing(loaded, lambda layer, step, links: 0 * links):  # an intervention still has the last word
        assert not loaded(images).any()
    with routelens.rerouted(loaded, links="routed"):
        assert not torch.equal(loaded(images), uniform(images))
    with pytest.raises(routelens.InputError, match="routes in its own code"), routelens.rerouted(loaded, router="em"):
        pass


def test_the_entropy_loss_reaches_its_links():
    settings = SHORT | {"steps": 30, "entropy_schedule": "constant"}
    plain, pushed = (routelens.train(f"{x}.pt", entropy_weight=x, **settings).info["history"][-1] for x in (0, 0.8))
    assert pushed["entropy_sum"] < plain["entropy_sum"] - 0.05


def test_it_resumes_to_the_same_run_unless_its_code_has_changed(monkeypatch):
    Path("beside.py").write_text("WIDTH = 1")
    Path("net.py").write_text("import beside\n" + Path("net.py").read_text())
    whole, update = routelens.train("whole.pt", record_every=2, **SHORT), Stepper.update
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Stepper, "update", lambda self, step: 1 / 0 if step == 3 else update(self, step))
        routelens.train("ckpt.pt", record_every=2, **SHORT)
    Path("beside.py").write_text("WIDTH = 2")
    with pytest.raises(routelens.InputError, match="differs in the code of its model"):
        routelens.train("ckpt.pt", record_every=2, **SHORT)
    Path("beside.py").write_text("WIDTH = 1")
    assert routelens.train("ckpt.pt", record_every=2, **SHORT).info["history"] == whole.info["history"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--model-arg", "classes=5"], "the data has 10 classes"),
        (["--model-arg", "depth=5"], "unexpected keyword argument 'depth'"),
        (["--size", 32], "cannot take a batch of shape [7, 1, 32, 32] at "),
        (["--iters", 3], "takes no setting iters"),
        (["--router", "em"], "takes no setting router"),
        (["--arch", "net.py:Nett"], "did you mean 'Net'"),
        (["--arch", "capsnet", "--model-arg", "classes=5"], "model_arg is for a model of your own"),
    ],
)
def test_what_does_not_fit_gets_one_line_before_training(flags, words, capsys):
    assert words in refusal(capsys, "train", "--arch", "net.py:Net", *flags)
    assert not list(Path().glob("ckpt*"))


def test_it_enters_a_study_whose_runs_depend_on_its_files(capsys):
    Path("mine.toml").write_text(STUDY)
    Path("beside.py").write_text("WIDTH = 1")
    Path("net.py").write_text("import beside\n" + Path("net.py").read_text())
    assert run_cli("reproduce", "mine.toml", "--workers", 1) == 0
    results = routelens.load_results("figures/mine-quick")
    is_uniform = (results.runs.model == "uniform") | (results.runs.test == "one-step")
    assert len(results.runs) == 8 and (results.runs.entropy[is_uniform] > 2 - 1e-6).all()
    assert (results.runs.entropy[~is_uniform] < 2 - 1e-5).all() and set(results.differences.seeds) == {2}
    assert len(pd.read_csv("figures/mine-quick/training.csv").groupby(["run", "seed"])) == 4
    assert r"\label{tab:mine-quick}" in Path("figures/mine-quick/table.tex").read_text()
    for text, state in [("WIDTH = 1", "finished"), ("WIDTH = 2", "to train")]:
        Path("beside.py").write_text(text)
        capsys.readouterr()
        assert run_cli("reproduce", "mine.toml", "--dry-run") == 0
        assert capsys.readouterr().out.count(state) >= 4


def test_a_decoders_mask_is_not_taken_for_the_scores():
    Path("masked.py").write_text(
        "import torch, net\n"
        "class Masked(net.Net):\n"
        "    def forward(self, images):\n"
        "        scores = super().forward(images)\n"
        "        return torch.eye(10)[scores.argmax(1)], scores\n"
    )
    plain, masked = routelens.train("a.pt", **SHORT), routelens.train("b.pt", **SHORT | {"arch": "masked.py:Masked"})
    torch.testing.assert_close(masked.state_dict(), plain.state_dict())
