"""Machines unlike this one: a second device, a GPU that torch cannot use, and no compiler."""

import json
import logging
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import two_layers

import routelens
from routelens import devices
from routelens.settings import FIELDS

SHORT = "--steps 2 --batch-size 4 --limit 16 --record-limit 4 --validation 0.003"
OWN = "net.py:Net --data sample"


def commands():
    yield f"train --arch capsnet-small --decoder --keep-checkpoints {SHORT}"
    yield f"train --arch scene-caps --data scenes --router leave-one-out --out scenes.pt {SHORT} --validation 0.0001"
    yield f"train --arch net.py:Net --links uniform --entropy-weight 0.1 --out own.pt {SHORT}"
    for model in ("ckpt.pt", OWN):
        for command in [
            "analyze entropy agreement evaluate measures mean-tree gradients --by label",
            "polarization --iters 1..3",
            "intervene",
            "parse-tree",
            "robustness --option changes=['shift','affine','noise','occlusion','pgd'] --option steps=2",
            "capture --poses --votes",
            "check",
        ]:
            yield f"{command} --model {model} --limit 4"
    yield from ["reconstructions --model ckpt.pt --limit 4", "over-training ckpt.steps --limit 4"]
    yield from ["analyze recovery parse-tree --model scenes.pt --limit 2", "report --model ckpt.pt --limit 4 --iters 2"]
    yield "analyze experts entropy intervene --model gate.py:Gate --data sample --limit 4"


GATE = """
import torch

class Gate(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.experts = torch.nn.Linear(28, 4), torch.nn.ModuleList(torch.nn.Linear(28, 10) for _ in range(4))

    def forward(self, images):
        weights, chosen = self.gate(tokens := images.view(-1, 28)).softmax(-1).topk(2)
        mixed = torch.zeros(len(tokens), 10)
        for number, expert in enumerate(self.experts):
            rows, ranks = torch.where(chosen == number)
            mixed = mixed.index_add(0, rows, weights[rows, ranks, None] * expert(tokens[rows]))
        return mixed.view(len(images), 28, 10).mean(1)
"""


def test_commands_run_on_a_second_device_and_a_training_step_never_waits_for_it(tmp_path):
    # As much public code does, these models make tensors without naming a device.
    (tmp_path / "net.py").write_text(Path(two_layers.__file__).read_text().replace("votes.new_zeros", "torch.zeros"))
    (tmp_path / "gate.py").write_text(GATE)
    (tmp_path / "commands.json").write_text(json.dumps(list(commands())))
    script = Path(__file__).with_name("standin.py")
    run = subprocess.run([sys.executable, script, "commands.json"], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    outcome = json.loads((tmp_path / "outcome.json").read_text())
    assert not outcome["failures"], [line for line in run.stderr.splitlines() if line.startswith("error")]
    assert outcome["in steps"] == 0 < outcome["waits"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine on which a GPU's code fails")
def test_auto_takes_the_cpu_where_torch_cannot_use_the_gpu(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    devices._gpu_runs.cache_clear()
    with caplog.at_level(logging.WARNING, "routelens"):
        assert devices.find_device() == devices.find_device() == torch.device("cpu")
    assert len(caplog.messages) == 1 and "cannot use the GPU" in caplog.text


def test_training_goes_on_without_a_compiler(tmp_path, caplog):
    from torch._inductor import config

    devices.why_not_compiled.cache_clear()
    short = {"arch": "capsnet-small", "steps": 1, "record_limit": 4, "validation": 0.003, "device": "cpu"}
    with config.patch({"cpp.cxx": ("no-such-compiler",), "force_disable_caches": True}):
        routelens.train(tmp_path / "ckpt.pt", compile="on", **short)
    devices.why_not_compiled.cache_clear()
    assert "Training without compiling" in caplog.text and (tmp_path / "ckpt.pt").exists()


def test_float32_is_not_rounded_and_the_users_setting_comes_back():
    with devices.true_float32():
        assert not torch.backends.cudnn.allow_tf32 and torch.backends.cudnn.deterministic
    assert torch.backends.cudnn.allow_tf32 and not torch.backends.cudnn.deterministic


@pytest.mark.parametrize("has_it", [False, True])
def test_only_a_cpu_with_bfloat16_trains_in_it_unasked(has_it, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_it})
    used = {name: devices.uses_bfloat16(name, torch.device("cpu")) for name in FIELDS["precision"].metadata["choices"]}
    assert used == {"auto": False, "fastest": has_it, "float32": False, "bfloat16": True}
