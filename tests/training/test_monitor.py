"""`Monitor` in someone's own loop, and the figures over training."""

import logging
import pickle
import subprocess
import sys
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
import torch
import two_layers
from helpers import refusal, run_cli, untrained
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import routelens
from routelens.analyses.analysis import ANALYSES

LAYERS = ["parts", "wholes"]


@pytest.fixture(scope="module")
def data():
    images, labels = routelens.load_data("sample").take(np.arange(48))
    return TensorDataset(images / 255, labels)


def noisy_net():
    """Dropout draws random numbers and batch norm keeps statistics, so a careless look would change its training."""
    model = two_layers.Net()
    model.stem.insert(1, nn.Sequential(nn.BatchNorm2d(16), nn.Dropout(0.2)))
    return model


def trained(make, data, every, autocast=False, compiled=False):
    torch.manual_seed(0)
    model = make()
    loader = DataLoader(data, 8, shuffle=True, generator=torch.Generator().manual_seed(1))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    model = torch.compile(model, backend="aot_eager") if compiled else model
    monitor = every and routelens.Monitor(model, loader, every, examples=12)
    for step, (images, labels) in enumerate(loader):
        with torch.autocast("cpu") if autocast else nullcontext():
            if monitor:
                monitor.step(step)
            loss = cross_entropy(10 * model(images), labels)
        loss.backward()
        if monitor and step == 3:
            monitor.look(step)  # between the gradients and their use
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict(), monitor


@pytest.mark.parametrize(
    ("make", "how"),
    [
        (noisy_net, {}),
        (noisy_net, {"autocast": True}),
        (lambda: two_layers.Net(iterations=2), {"compiled": True}),
        (lambda: untrained("capsnet-small", "random").train(), {}),
    ],
)
def test_training_is_the_same_to_the_bit(make, how, data):
    (plain, _), (watched, monitor) = trained(make, data, 0, **how), trained(make, data, 2, **how)
    assert all(torch.equal(plain[name], watched[name]) for name in plain)
    assert monitor.table.step.tolist() == [0, 2, 3, 4]
    assert monitor.table.filter(regex="^(entropy|gradient)/").notna().all(axis=None)
    assert len(monitor.table.filter(regex="^(entropy|gradient)/").columns) >= 2


DISTRIBUTED = """
import sys, torch, routelens, two_layers
rank = int(sys.argv[1])
torch.distributed.init_process_group("gloo", init_method=f"file://{sys.argv[2]}", rank=rank, world_size=2)
ends = []
for watched in (False, True):
    torch.manual_seed(0)
    net = two_layers.Net()
    net.stem.insert(1, torch.nn.BatchNorm2d(16))
    model, images = torch.nn.parallel.DistributedDataParallel(net), torch.rand(2, 4, 1, 28, 28)[rank]
    monitor = routelens.Monitor(model, (images, torch.arange(4)), 1) if watched and rank == 0 else None
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(3):
        model(images)[:, 0].sum().backward()
        if monitor:
            assert monitor.step(step)["gradient/parts"] > 0
        optimizer.step()
    ends.append(list(net.state_dict().values()))
assert all(map(torch.equal, *ends))
torch.distributed.destroy_process_group()
"""


def test_one_process_of_a_distributed_run_may_look_alone(tmp_path):
    code = f"import sys; sys.path[:0] = {sys.path!r}\n{DISTRIBUTED}"
    runs = [subprocess.Popen([sys.executable, "-c", code, str(rank), tmp_path / "store"]) for rank in (0, 1)]
    try:
        assert [run.wait(120) for run in runs] == [0, 0]
    finally:
        for run in runs:
            run.kill()


def test_a_row_holds_what_the_analyses_give(checkpoint, data):
    model, logged = routelens.load(checkpoint), []
    monitor = routelens.Monitor(model, data, log=logged.append)
    assert monitor.step(0) == logged[0] and all(type(value) in (int, float) for value in logged[0].values())
    assert logged[0]["entropy/classes"] == pytest.approx(routelens.entropy(model, data).entropy.item())
    assert logged[0]["accuracy"] == routelens.evaluate(model, data).accuracy.item()
    assert all(weight.grad is None for weight in model.parameters())
    cross_entropy(model(data.tensors[0][:32]), data.tensors[1][:32]).backward()
    assert logged[0]["gradient/classes"] == pytest.approx(model.classes.weight.grad.norm().item(), rel=1e-4)
    further = routelens.Monitor(model, data, analyses=["polarization"], by="correct", iters=5).step()
    assert further["polarization.step/True/classes"] > 0


@pytest.mark.parametrize(
    ("steps", "looks"),
    [
        (range(21), [0, 10, 20]),
        (range(1, 21), [10, 20]),
        ([0, 0, 7, 14, 14, 21], [0, 14, 21]),
        ([None] * 11, [0, 10]),
        ([*range(8)] * 3, [0, 10, 20]),
    ],
)
def test_when_it_looks(steps, looks, data):
    monitor = routelens.Monitor(two_layers.Net(), data, 10, analyses="entropy", examples=2)
    for step in steps:
        monitor.step(step)
    assert monitor.table.step.tolist() == looks


def test_saturation_is_the_share_of_inputs_that_have_their_final_parent(data):
    models, parents = {}, []
    for step, noise in [(20, 0), (0, 1), (10, 0.02)]:
        torch.manual_seed(0)
        models[step] = model = two_layers.Net().requires_grad_(False)
        model.stem[2].weight.mul_(30), model.parts.weight.add_(noise * torch.randn_like(model.parts.weight))
        with routelens.capture(model) as trace:
            model(data.tensors[0][:20])
        parents.append(trace["parts"].links[-1].argmax(-1))
    table = routelens.over_training(models, data.tensors[0][:20])
    expected = [(parents[place] == parents[0]).double().mean().item() for place in (1, 2, 0)]
    assert table["saturation/parts"].tolist() == pytest.approx(expected, abs=2e-3) and expected[0] < expected[1] < 1
    # Uniform links choose no parent, so they are never saturated.
    assert "saturation/classes" not in routelens.over_training({0: untrained("capsnet-small", "uniform")}, data)


def test_a_look_keeps_a_few_kilobytes(checkpoint, data):
    monitor = routelens.Monitor(routelens.load(checkpoint), data, 1)
    monitor.step()
    before = len(pickle.dumps(monitor))
    for _ in range(3):
        monitor.step()
    assert len(pickle.dumps(monitor)) - before < 3 * 10_000  # the links of one look are 550,000 bytes


def test_a_failure_is_reported_once_and_ends_nothing(data, caplog, monkeypatch):
    class Broken(routelens.Analysis):
        def update(self, batch):
            raise ZeroDivisionError("of its own")

    def log(row):
        raise ConnectionError("no server")

    monkeypatch.setitem(ANALYSES, "broken", Broken)
    model = two_layers.Net()
    monitor = routelens.Monitor(model, data, 1, log, examples=4)
    with caplog.at_level(logging.WARNING, "routelens"):
        rows = [monitor.step(), monitor.step()]
        model.parts.weight.data.fill_(torch.nan)
        rows += [monitor.step(), monitor.step()]
    assert ["entropy/parts" in row for row in rows] == [True, True, False, False] and model.training
    for words in ("of its own", "no server", "NotFinite"):
        assert sum(words in message for message in caplog.messages) == 1, caplog.messages
    assert "dead/wholes" not in rows[-1]  # 0 would look healthy
    assert monitor.table["saturation/parts"][1] == 1 and monitor.plot().axes


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"batches": torch.rand(2, 3, 28, 28)}, "cannot run on its examples"),
        ({"batches": (torch.rand(2, 1, 28, 28), torch.tensor([3, 12]))}, "the label 12"),
        ({"iters": [1, 3]}, "one iteration count"),
        ({"every": 0}, "every must be"),
        ({"log": "wandb"}, "log must be a function"),
        ({"analyses": ["entorpy"]}, "did you mean 'entropy'"),
    ],
)
def test_what_cannot_work_is_refused_before_training(given, words, data):
    with pytest.raises(routelens.InputError, match=words):
        routelens.Monitor(two_layers.Net(), **{"batches": data} | given)


def test_kept_checkpoints_give_the_history_again(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    train = ["train", "--arch", "capsnet-small", "--steps", 4, "--record-every", 2, "--record-limit", 16]
    assert run_cli(*train, "--keep-checkpoints") == 0 and (tmp_path / "ckpt.history.png").exists()
    assert run_cli("over-training", "ckpt.steps", "--limit", 16) == 0
    history, again = pd.read_csv("ckpt.history.csv"), pd.read_csv("results/training.csv")
    same = ["step", "gradient/classes", "saturation/classes"]
    pd.testing.assert_frame_equal(again[same], history[same], rtol=1e-4)
    assert again["entropy/classes"][:2].tolist() == pytest.approx(history["entropy/classes"][:2].tolist())
    assert (
        set(again.model) == {"ckpt.steps"} and len(routelens.over_training("ckpt.steps", torch.rand(2, 1, 28, 28))) == 3
    )
    with pytest.raises(routelens.InputError, match="two of the checkpoints are from step 4"):
        routelens.over_training(["ckpt.steps/step0000004.pt", "ckpt.pt"], torch.rand(2, 1, 28, 28))
    [axes] = routelens.plot_training(
        pd.concat([again, again.assign(model="other")])[["step", "accuracy", "model"]]
    ).axes
    assert len(axes.lines) == 2
    (tmp_path / "ckpt.pt").unlink()
    assert "step0000000.pt exists" in refusal(capsys, *train)
    assert run_cli(*train, "--overwrite") == 0 and not list((tmp_path / "ckpt.steps").iterdir())


def test_seeds_are_drawn_as_a_mean_with_students_interval():
    table = pd.DataFrame({"step": [0, 0, 0, 5, 5, 5], "entropy/a": [0.9, 0.9, 0.9, 0.4, 0.5, 0.6]})
    [axes] = routelens.plot_training(table).axes
    assert axes.lines[0].get_ydata().tolist() == pytest.approx([0.9, 0.5])
    assert axes.collections[0].get_paths()[0].vertices[:, 1].min() == pytest.approx(
        0.5 - 4.3027 * 0.1 / 3**0.5, abs=1e-4
    )
