import json
import sys
from argparse import Namespace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from foreign import styles
from helpers import refusal, run_cli

import routelens
from routelens.capture.discover import shares
from routelens.data.dataset import at_most

MODEL = f"{styles.__file__}:Classifier"
DATA = ["--data", "sample", "--limit", 24]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr("routelens.analyses.result.Result.has_figure", False)  # most of the time, and tested elsewhere


@pytest.fixture
def model():
    torch.manual_seed(5)
    model = styles.Classifier(rounds=2)
    torch.save(model.state_dict(), "state.pt")
    return model


def printed(capsys, *args):
    assert run_cli(*args, "--json") == 0, capsys.readouterr().err
    return pd.DataFrame(json.loads(capsys.readouterr().out))


def sample(prepare=lambda images: images):
    data = routelens.load_data("sample")
    rows = at_most(torch.arange(len(data)).numpy(), 24)
    return [(prepare(torch.tensor(data.images[rows].tolist()) / 255), torch.from_numpy(data.labels[rows]))]


@pytest.mark.parametrize("command", ["entropy", "agreement", "evaluate"])
def test_commands_match_python_live_and_from_a_trace(model, capsys, command):
    options = ["--model", MODEL, "--weights", "state.pt", "--model-arg", "rounds=2", *DATA]
    expected = getattr(routelens, command)(model, sample())
    assert printed(capsys, "capture", *options).values.tolist() == [["digits", 2, 1, 18, 10]]
    for source in (options, ["--model", "results/trace.npz"]):
        pd.testing.assert_frame_equal(printed(capsys, command, *source), expected, check_dtype=False, atol=1e-6)


@pytest.mark.parametrize("command", ["measures", "intervene", "parse-tree", "polarization"])
def test_every_other_analysis_takes_the_model(model, capsys, command):
    assert set(printed(capsys, command, "--model", MODEL, "--weights", "state.pt", *DATA).layer) >= {"digits"}


@pytest.mark.parametrize(
    "saved",
    [
        lambda model: torch.nn.DataParallel(model).state_dict(),
        lambda model: {f"_orig_mod.module.{name}": x for name, x in model.state_dict().items()},
        lambda model: {name.replace("digits.", "digits._orig_mod."): x for name, x in model.state_dict().items()},
        lambda model: {"epoch": 3, "loss": torch.ones(()), "net": model.state_dict(), "optimiser": {"state": {}}},
        lambda model: {"net": model.state_dict(), "best": np.float32(0.9), "args": Namespace(lr=0.1, out=Path("a"))},
        lambda model: {"net": model.state_dict(), "losses": np.ones(3), "rng": np.random.get_state(), "n": np.int64(1)},
    ],
)
def test_weights_in_their_usual_wrappings(model, capsys, saved):
    expected = routelens.entropy(model, sample(), 3).entropy[0]
    torch.save(saved(model), "wrapped.pt")
    table = printed(capsys, "entropy", "--model", MODEL, "--weights", "wrapped.pt", *DATA)
    assert table.entropy[0] == pytest.approx(expected, abs=1e-6)


def test_weights_in_a_safetensors_file(model, capsys):
    safetensors.torch.save_model(model, "state.safetensors")
    table = printed(capsys, "entropy", "--model", MODEL, "--weights", "state.safetensors", *DATA)
    assert table.entropy[0] == pytest.approx(routelens.entropy(model, sample(), 3).entropy[0], abs=1e-6)
    Path("short.safetensors").write_bytes(Path("state.safetensors").read_bytes()[:-9])
    assert "cut short" in refusal(capsys, "entropy", "--model", MODEL, "--weights", "short.safetensors", *DATA)


def test_our_own_failure_is_not_blamed_on_the_model(capsys, monkeypatch):
    monkeypatch.setattr(shares, "flags_of", lambda *_: 1 / 0)
    assert run_cli("entropy", "--model", MODEL, *DATA) == 1
    message = capsys.readouterr().err.splitlines()[-1]
    assert "a fault in routelens" in message and "the model failed" not in message


def test_a_package_with_a_factory_and_input_preparation(model, capsys, tmp_path):
    (folder := tmp_path / "project" / "nets").mkdir(parents=True)
    (folder / "__init__.py").touch()
    (folder / "sizes.py").write_text("ROUNDS = 2")
    (folder / "model.py").write_text(
        "import argparse\nfrom foreign.styles import Classifier\nfrom .sizes import ROUNDS\n"
        "argparse.ArgumentParser().parse_args()\nprint('noise')\n"
        "def make(): return Classifier(ROUNDS)\ndef mirror(x): return x.flip(-1)\n"
    )
    file = folder / "model.py"
    options = ["--weights", "state.pt", "--input-mean", 0.5, "--input-std", 0.25, "--prepare", f"{file}:mirror"]
    table = printed(capsys, "entropy", "--model", f"{file}:make", *options, *DATA)
    expected = routelens.entropy(model, sample(lambda images: ((images - 0.5) / 0.25).flip(-1)))
    assert table.entropy[0] == pytest.approx(expected.entropy[0], abs=1e-6)


def test_polarization_of_a_model_whose_count_cannot_be_set(capsys, tmp_path):
    (tmp_path / "flat.py").write_text("def rows(images): return images[:, 0, ::7, ::7]")
    options = ["--model", f"{styles.__file__}:Experts", "--prepare", "flat.py:rows", *DATA]
    assert printed(capsys, "polarization", *options).iterations.tolist() == [1]
    assert printed(capsys, "polarization", *options, "--iters", "1..3").iterations.tolist() == [1]
    assert run_cli("polarization", *options, "--iters", "2..3") == 2


def test_check_exits_with_1_on_findings(capsys):
    assert run_cli("check", "--model", MODEL) == 0
    assert "digits: 18 inputs, 10 outputs, 3 iterations" in capsys.readouterr().out
    assert run_cli("check", "--model", f"{styles.__file__}:Shared", "--input-shape", "4,4", "--json") == 1
    [finding] = json.loads(capsys.readouterr().out)
    assert finding["kind"] == "batch-leak" and ".mean(0" in finding["code"] and finding["fix"]


class RunsCode:
    def __reduce__(self):
        return open, ("ran", "w")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--model", MODEL], "give --data"),
        (["--model", styles.__file__, *DATA], "name the model's class too"),
        (["--model", "absent.py:Net", *DATA], "there is no file absent.py"),
        (["--model", "broken.py:Net", *DATA], "broken.py:1: ModuleNotFoundError"),
        (["--model", f"{styles.__file__}:Classifer", *DATA], "did you mean 'Classifier'"),
        (["--model", MODEL, "--model-arg", "size=1", *DATA], "unexpected keyword argument 'size'"),
        (["--model", MODEL, "--input-size", 50, *DATA], "--input-size and --prepare"),
        (["--model", MODEL, "--input-mean", 0, "--input-mean", 0, *DATA], "images of 1 channels"),
        (["--model", MODEL, "--weights", "code.pt", *DATA], "would run their code"),
        (["--model", MODEL, "--weights", "hidden.pt", *DATA], "would run their code"),
        (["--model", MODEL, "--weights", "part.pt", *DATA], "missing from it, conv.bias"),
        (["--model", MODEL, "--weights", "wide.pt", *DATA], "size mismatch for conv.bias"),
        (["--model", MODEL, "--weights", "two.pt", *DATA], "several sets of weights (net, ema)"),
        (["--model", "state.pt", "--weights", "state.pt"], "--weights is for --model FILE.py:Class"),
    ],
)
def test_mistakes_get_one_line(model, capsys, tmp_path, options, message):
    (tmp_path / "broken.py").write_text("import no_such_module")
    state = model.state_dict()
    torch.save({"net": RunsCode()}, "code.pt")
    torch.save({"net": state, "args": Namespace(hook=RunsCode())}, "hidden.pt")
    torch.save({name: x for name, x in state.items() if name != "conv.bias"}, "part.pt")
    torch.save(state | {"conv.bias": torch.ones(99)}, "wide.pt")
    torch.save({"net": state, "ema": state}, "two.pt")
    assert run_cli("entropy", *options) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert not (tmp_path / "ran").exists()


def test_a_trace_names_the_option_that_it_cannot_take(model, capsys):
    routelens.record(model, sample(), "trace.npz")
    assert refusal(capsys, "entropy", "--model", "trace.npz", *DATA).endswith("leave out --data and --limit")
    for command in ("check", "parse-tree", "intervene", "capture"):
        assert "must run the model" in refusal(capsys, command, "--model", "trace.npz")


def test_messages_about_a_model_that_is_one_layer(capsys):
    assert run_cli("check", "--model", f"{styles.__file__}:Experts") == 2
    assert "see --input-shape" in capsys.readouterr().err
    result = routelens.analyze(styles.Experts(), torch.randn(1, 5, styles.N), "experts")["experts"]
    assert "least even in the layer, " in result.summary and result.caption.endswith("1 example")
