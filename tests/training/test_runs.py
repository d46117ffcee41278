import socket
import subprocess
import sys

import pandas as pd
import pytest
import torch
from helpers import refusal, run_cli
from torch.testing import assert_close

import routelens
from routelens.files import sole_writer
from routelens.models import ARCHITECTURES, Network
from routelens.routing import ROUTERS
from routelens.training.step import Stepper

QUICK = {"arch": "capsnet-small", "validation": 0.05, "device": "cpu"}
ROUTELENS = [sys.executable, "-m", "routelens"]


def flags(**settings):
    return [part for name, value in settings.items() for part in (f"--{name.replace('_', '-')}", str(value))]


def torchrun():
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    with socket.create_server(("127.0.0.1", 0)) as free:
        launch.append(f"--master-port={free.getsockname()[1]}")
    return launch


def weights(path):
    return torch.load(path, weights_only=True)["weights"]


@pytest.mark.parametrize("router", [*ROUTERS, "uniform", "random"])
def test_each_router_learns_with_its_defaults(router, tmp_path):
    model = routelens.train(tmp_path / "m.pt", router=router, epochs=1, **QUICK)
    assert model.info["history"][-1]["accuracy"] > 0.4
    assert not model.info["collapsed"]


def test_em_learns_in_convolutional_layers_too(tmp_path):
    model = routelens.train(tmp_path / "m.pt", **QUICK | {"arch": "caps1"}, router="em", size=14, epochs=2)
    assert model.info["history"][-1]["accuracy"] > 0.4


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_each_architecture_trains_from_the_command_line(arch, tmp_path):
    settings = {"arch": arch, "batch_size": 4, "validation": 0.002, "steps": 1, "device": "cpu"}
    settings |= {"size": 17} if ARCHITECTURES[arch].inputs == "images" else {"data": "scenes:objects=2"}
    for lr in (0, 0.01):
        assert run_cli("train", *flags(**settings, lr=lr, out=tmp_path / f"{lr}.pt")) == 0
    still, moved = (dict(routelens.load(tmp_path / f"{lr}.pt").named_parameters()) for lr in (0, 0.01))
    assert [name for name in still if name.endswith("weight") and torch.equal(still[name], moved[name])] == []


def test_the_history_has_each_layers_measures_and_the_four_shares(tmp_path):
    settings = flags(**QUICK, steps=4, record_every=2, out=tmp_path / "m.pt")
    assert run_cli("train", *settings, "--record-agreement", "--decoder") == 0
    history = pd.read_csv(tmp_path / "m.history.csv")
    assert history.step.tolist() == [0, 2, 4]
    assert history[["both", "initial_only", "link_only", "neither"]].sum(axis=1).tolist() == pytest.approx([1] * 3)
    assert history["entropy/classes"].between(0.9, 1).all() and history["dead/classes"].between(0, 1).all()
    figures = {f"m.{name}.{ending}" for name in ("history", "agreement") for ending in ("png", "pdf")}
    assert {path.name for path in tmp_path.iterdir()} == {"m.pt", "m.history.csv", *figures}


def test_no_batch_of_a_large_models_history_is_larger_than_those_of_training(tmp_path, monkeypatch):
    monkeypatch.setattr("routelens.training.loop.LARGE_MODEL", 1000)
    sizes, run = set(), Network.run
    monkeypatch.setattr(Network, "run", lambda self, images, *more: sizes.add(len(images)) or run(self, images, *more))
    routelens.train(tmp_path / "ckpt.pt", arch="capsnet-small", steps=1, batch_size=8, validation=0.02, device="cpu")
    assert max(sizes) == 8


def test_the_entropy_loss_lowers_the_entropy(tmp_path):
    settings = QUICK | {
        "arch": "face-caps1",
        "size": 20,
        "steps": 80,
        "batch_size": 16,
        "entropy_schedule": "constant",
        "lr": 0.01,
    }
    plain, pressed = (
        routelens.train(tmp_path / f"{weight}.pt", entropy_weight=weight, **settings).info["history"][-1]["entropy_sum"]
        for weight in (0, 0.8)
    )
    assert pressed < 0.8 * plain


def test_a_run_that_learns_nothing_is_called_collapsed(tmp_path, capsys):
    assert run_cli("train", *flags(**QUICK, steps=1, lr=0, out=tmp_path / "m.pt")) == 0
    assert "collapsed" in capsys.readouterr().err
    assert run_cli("evaluate", *flags(model=tmp_path / "m.pt", limit=5, out=tmp_path)) == 0
    assert "collapsed" in capsys.readouterr().err


def test_a_killed_run_resumes_to_the_same_weights(tmp_path):
    settings = QUICK | {"arch": "face-caps1", "size": 20, "router": "random", "batch_size": 8, "limit": 80}
    command = [*ROUTELENS, "train", *flags(**settings, steps=90, record_every=7, entropy_weight=0.2, shift=2)]
    subprocess.run([*command, "--out", tmp_path / "whole.pt"], check=True)
    with subprocess.Popen([*command, "--out", tmp_path / "m.pt"], stderr=subprocess.PIPE, text=True) as process:
        epochs = (line for line in process.stderr if line.startswith("Epoch"))
        next(epochs), next(epochs)
        process.kill()
    assert not (tmp_path / "m.pt").exists()
    resumed = subprocess.run([*command, "--out", tmp_path / "m.pt"], check=True, capture_output=True, text=True)
    assert "Resuming at step" in resumed.stderr
    assert_close(weights(tmp_path / "m.pt"), weights(tmp_path / "whole.pt"), rtol=0, atol=0)
    assert (tmp_path / "m.history.csv").read_text() == (tmp_path / "whole.history.csv").read_text()


def test_two_processes_take_the_same_steps_as_one(tmp_path):
    # With plain SGD, a step is the gradient times the rate.
    settings = QUICK | {"optimizer": "sgd", "lr": 0.5, "steps": 3, "shift": 2, "entropy_weight": 0.1}
    subprocess.run([*torchrun(), "-m", "routelens", "train", *flags(**settings, out=tmp_path / "two.pt")], check=True)
    for name, lr in [("one", 0.5), ("start", 0)]:
        routelens.train(tmp_path / f"{name}.pt", **settings | {"lr": lr})
    start, one, two = (weights(tmp_path / f"{name}.pt") for name in ("start", "one", "two"))
    for name in start:
        assert (two[name] - one[name]).norm() < 1e-3 * (one[name] - start[name]).norm()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_gloo_thread_outlives_training(tmp_path):
    """One that does can abort the process as Python exits."""
    train = f"routelens.train({str(tmp_path / 'm.pt')!r}, steps=1, **{QUICK})"
    threads = "print([path.read_text() for path in pathlib.Path('/proc/self/task').glob('*/comm')])"
    (tmp_path / "script.py").write_text(f"import pathlib, routelens; {train}; {threads}")
    printed = subprocess.check_output([*torchrun(), tmp_path / "script.py"], text=True)
    assert printed.count("]") == 2 and "gloo" not in printed


def test_a_nan_names_its_step_and_layer_and_keeps_the_last_good_checkpoint(tmp_path, monkeypatch, capsys):
    update = Stepper.update

    def poisoning_update(self, step):
        update(self, step)
        if step == 12:
            self.model.stem[2].bias.data[0] = float("nan")

    monkeypatch.setattr(Stepper, "update", poisoning_update)
    assert run_cli("train", *flags(**QUICK, steps=40, record_every=10, out=tmp_path / "m.pt")) == 1
    message = capsys.readouterr().err.splitlines()[-1]
    assert "step 14: the output of layer 'stem.2' is not finite" in message and "from step 10" in message
    assert not (tmp_path / "m.pt").exists()
    assert routelens.load(tmp_path / "m.partial.pt")(torch.rand(1, 1, 28, 28)).isfinite().all()


def test_nothing_is_replaced_unasked_or_by_a_run_that_is_interrupted(tmp_path, monkeypatch, capsys):
    command = ["train", *flags(**QUICK, steps=4, record_every=2, out=tmp_path / "m.pt")]
    (tmp_path / "m.pt").write_text("precious")
    assert "--overwrite" in refusal(capsys, *command)

    def interrupt(self, step):
        if step == 3:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Stepper, "update", interrupt)
        assert run_cli(*command, "--overwrite") == 130
    assert (tmp_path / "m.pt").read_text() == "precious"

    (tmp_path / "m.pt").unlink()
    assert "differs in lr" in refusal(capsys, *command, "--lr", "0.1")
    with sole_writer(tmp_path / "m.pt"):
        assert "another run is writing" in refusal(capsys, *command)


def test_idle_settings_are_named_and_runs_with_dotted_names_share_no_file(tmp_path, capsys):
    for lr in (0.1, 0.01):
        assert run_cli("train", *flags(**QUICK, steps=1, lr=lr, momentum=0.9, out=tmp_path / f"lr{lr}")) == 0
    assert "momentum has no effect: it needs optimizer sgd" in capsys.readouterr().err
    assert {path.name for path in tmp_path.glob("*.csv")} == {"lr0.1.history.csv", "lr0.01.history.csv"}


def test_starting_from_another_checkpoint(checkpoint, tmp_path):
    model = routelens.train(tmp_path / "m.pt", init_from=checkpoint, decoder=True, steps=1, lr=0, **QUICK)
    assert torch.equal(model.classes.weight, routelens.load(checkpoint).classes.weight)
    with pytest.raises(routelens.InputError, match="none of the weights"):
        routelens.train(tmp_path / "n.pt", init_from=checkpoint, **QUICK | {"arch": "cnn3"})


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("compile", ["off", "on"])
def test_training_on_a_gpu(compile, tmp_path):
    routelens.train(tmp_path / "m.pt", arch="caps1", epochs=3, entropy_weight=0.05, compile=compile, device="cuda")
    batches = routelens.Batches(routelens.load_data("sample"))
    assert routelens.evaluate(routelens.load(tmp_path / "m.pt"), batches).accuracy.item() > 0.5
