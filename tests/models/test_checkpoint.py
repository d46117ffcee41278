import errno
import os
import pathlib

import pytest
import torch
from helpers import refusal, untrained

import routelens


def test_a_checkpoint_rebuilds_its_model(tmp_path):
    task = routelens.Task(("a", "b"), (1, 12, 12), 16, "window", (0.3,), (0.2,))
    routing = routelens.Routing("em", 2, options={"variance_eps": 0.5})
    model = routelens.build("resnet34-caps", task, routing, stem="two-layer", regroup=True).eval()
    routelens.save(model, tmp_path / "m.pt")
    state = torch.get_rng_state()
    loaded = routelens.load(tmp_path / "m.pt")
    assert torch.equal(state, torch.get_rng_state())
    images = torch.rand(2, 1, 12, 12)
    assert torch.equal(loaded(images), model(images))
    stated = routelens.Routing("em", 2, options={"inverse_temperature": 0.01, "variance_eps": 0.5})
    assert (loaded.task, loaded.classes.routing, loaded.training) == (task, stated, False)


def test_a_trained_checkpoint_describes_its_run(checkpoint):
    info = torch.load(checkpoint, weights_only=True)["info"]
    assert (info["settings"]["data"], info["settings"]["seed"], info["routing"]["router"]) == ("sample", 0, "dynamic")
    assert info["versions"]["torch"] == torch.__version__


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return pathlib.Path.touch, (self.path,)


def flipped_byte(good):
    data = bytearray(good.read_bytes())
    data[len(data) // 2] ^= 1
    return data


def edited(good, **changes):
    return torch.load(good, weights_only=True) | changes


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda good, bad: None, "no checkpoint at"),
        (lambda good, bad: bad.mkdir(), "is a folder"),
        (lambda good, bad: bad.touch(), "is empty"),
        (lambda good, bad: bad.write_text("hello"), "not a PyTorch checkpoint"),
        (lambda good, bad: bad.write_bytes(good.read_bytes()[:9000]), "cut short or damaged"),
        (lambda good, bad: bad.write_bytes(flipped_byte(good)), "checksum"),
        (lambda good, bad: torch.save(torch.nn.Linear(2, 2).state_dict(), bad), "not a routelens checkpoint"),
        (lambda good, bad: torch.save(edited(good, format_version=2), bad), "upgrade routelens"),
        (lambda good, bad: torch.save(edited(good, weights={}), bad), "does not fit"),
        (lambda good, bad: torch.save(Trap(bad.with_name("ran")), bad), "would run their code"),
    ],
)
def test_bad_checkpoints_get_one_line(write, message, checkpoint, tmp_path, capsys):
    write(checkpoint, tmp_path / "bad.pt")
    assert message in refusal(capsys, "entropy", "--model", tmp_path / "bad.pt", "--out", tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_failed_write_leaves_the_good_checkpoint(tmp_path, monkeypatch):
    routelens.save(untrained("capsnet-small"), tmp_path / "m.pt")
    before = (tmp_path / "m.pt").read_bytes()

    def full_disk(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        routelens.save(untrained("capsnet-small"), tmp_path / "m.pt")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]
