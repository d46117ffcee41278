"""Machines unlike this one: a second device, a GPU that torch cannot use, and no compiler."""

import json
import logging
import re
import subprocess
import sys
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import pandas as pd
import pytest
import torch
import two_layers
from experts.language import save_model_and_texts
from parts.drawn import draw_objects

import routelens
from routelens import devices
from routelens.capture.state import own_randomness
from routelens.cli import cli
from routelens.kernels import switch
from routelens.routing.kernels import jit
from routelens.routing.router import ROUTERS, is_built_in
from routelens.settings import FIELDS

STANDIN = Path(__file__).with_name("standin.py")
SHORT = "--steps 2 --batch-size 4 --limit 16 --record-limit 4 --validation 0.003"
OWN = "net.py:Net --data sample"
OWN_VISION = "models.py:Colours"
LANGUAGE = "hf:mixtral --data texts --context 16 --limit 2"
SUMS = "entropy agreement evaluate measures mean-tree gradients polarization link-overconfidence --by label --limit 4"
HAS_TRANSFORMERS = find_spec("transformers") is not None


def for_both(kind):
    """The two kinds of GPU differ in where they keep sums and training images, so these run on each."""
    yield f"train --arch capsnet-small --decoder --rotate 10 --shift 2 --flip --jitter --out {kind}.pt {SHORT}"
    yield f"train --arch net.py:Net --links uniform --entropy-weight 0.1 --optimizer sgd --out {kind}-1.pt {SHORT}"
    yield f"train --arch scene-caps --data scenes --router leave-one-out --out {kind}-2.pt {SHORT} --validation 1e-4"
    yield f"analyze {SUMS} --model ckpt.pt --out {kind}"
    yield f"analyze recovery parse-tree --model {kind}-2.pt --limit 2"
    yield "analyze experts entropy intervene --model models.py:Gate --data sample --limit 4"
    yield "reconstructions --model ckpt.pt --limit 4"
    yield "intervene --model ckpt.pt --limit 4"
    changes = "--option changes=['shift','affine','noise','occlusion','pgd'] --option steps=1"
    yield f"robustness {changes} --model {'ckpt.pt' if kind == 'apple' else OWN} --limit 2"
    yield f"arrangement --model {OWN_VISION} --swapped swapped --other data/other"
    if HAS_TRANSFORMERS:
        yield f"analyze experts intervene --model {LANGUAGE}"


def commands():
    yield "train --arch face-caps1 --data data --size 16 --steps 1 --batch-size 4 --record-limit 2 --out faces.pt"
    yield "arrangement --model faces.pt --swapped swapped --other data/other --all-faces"
    yield f"analyze {SUMS} --model {OWN}"
    for model in ("ckpt.pt", OWN):
        for command in ["parse-tree", "capture --poses --votes", "check"]:
            yield f"{command} --model {model} --limit 4"
    for model in ("faces.pt", f"{OWN_VISION} --face-class 1"):
        yield f"compositionality --model {model} --swapped swapped --all-faces"
    yield "slots --model models.py:Slots --data sample --limit 4"
    yield "over-training ckpt.steps --limit 4"
    yield f"report --model {OWN} --limit 2 --iters 2"
    yield "demo"
    yield "score-routers dynamic --iters 1 --task gaussian"
    yield from ["reproduce every-router.toml --dry-run", "reproduce study.toml", "figures"]
    if HAS_TRANSFORMERS:
        yield f"check --model {LANGUAGE}"


NEEDS_MORE_THAN_APPLE_HAS = [
    "entropy --model models.py:InFloat64 --data sample --limit 4",
    f"train --arch models.py:WithMissingOperator --out missing.pt {SHORT}",
]
BROKEN = f"train --arch models.py:Broken --out broken.pt {SHORT}"
INSISTING = f"{NEEDS_MORE_THAN_APPLE_HAS[0]} --device standin"
ON_CPU = [
    "swap-parts --in data/things --boxes boxes.csv --out swapped",
    f"train --arch capsnet-small --decoder --keep-checkpoints {SHORT} --device cpu",
    f"analyze {SUMS} --model ckpt.pt --out cpu --device cpu",
]

# As much public code does, these models make tensors without naming a device.
MODELS = """
import torch
from net import Net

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

class Slots(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 3)

    def forward(self, images):
        tokens = super().forward(images[..., ::7, ::7].flatten(2).mT)
        slots = torch.randn(len(images), 3, 3)
        for _ in range(2):
            attention = (slots @ tokens.mT).softmax(1)
            slots = (attention / attention.sum(-1, keepdim=True)) @ tokens
        return slots

class Colours(torch.nn.Sequential):
    def __init__(self):
        super().__init__(torch.nn.Conv2d(3, 2, 8, 8), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())

class InFloat64(Net):
    def forward(self, images):
        return super().forward(images).double().float()

class WithMissingOperator(Net):
    def forward(self, images):
        return super().forward(images) + 0 * torch.ones(2, 2).geqrf()[1][0]

class Broken(Net):
    def forward(self, images):
        return super().forward(images) + torch.ones(3)
"""
STUDY = """
title = "A study"
data = "sample"
metrics = ["accuracy", "entropy"]
[settings]
quick = { seeds = 1, steps = 2, batch_size = 2, limit = 16, record_limit = 4, validation = 0.003 }
[models]
"""


def write_inputs(folder):
    (folder / "net.py").write_text(Path(two_layers.__file__).read_text().replace("votes.new_zeros", "torch.zeros"))
    (folder / "models.py").write_text(MODELS)
    (folder / "study.toml").write_text(STUDY + 'small = { arch = "capsnet-small" }')
    models = [f'{name} = {{ arch = "capsnet-small", router = "{name}" }}' for name in ROUTERS if is_built_in(name)]
    (folder / "every-router.toml").write_text(STUDY + "\n".join(models))
    draw_objects(folder / "data", 10)
    (folder / "data/boxes.csv").rename(folder / "boxes.csv")
    if HAS_TRANSFORMERS:
        save_model_and_texts(folder / "mixtral", folder / "texts")


def test_every_command_is_tried_on_the_second_device():
    tried = {
        word for command in [*ON_CPU, *for_both("apple"), *commands()] for word in command.partition(" -")[0].split()
    }
    assert cli.commands.keys() - tried == {"swap-faces"} and not takes_device("swap-faces")  # it needs real photos


def takes_device(command):
    return any(option.name == "device" for option in cli.commands[command.split()[0]].params)


def outcomes_of(folder, sound, **more):
    """Run the `sound` commands of each kind of GPU, which must succeed and agree with the CPU, and then `more`."""
    write_inputs(folder)
    lists = {kind: [*listed, *more.get(kind, [])] for kind, listed in sound.items()}
    first = next(iter(lists))
    lists[first] = [*ON_CPU, *lists[first]]
    (folder / "commands.json").write_text(json.dumps(lists))
    run = subprocess.run([sys.executable, STANDIN, "commands.json"], cwd=folder, capture_output=True, timeout=900)
    assert run.returncode == 0, run.stderr
    outcomes = json.loads((folder / "outcomes.json").read_text())
    failures = [
        (kind, command, outcome)
        for kind, listed in sound.items()
        for command, outcome in outcomes[kind].items()
        if command in listed and not succeeded(command, **outcome)
    ]
    assert not failures, json.dumps(failures, indent=1)
    tables = {table.name: pd.read_csv(table) for table in (folder / "cpu").glob("*.csv")}
    assert len(tables) >= 8
    for kind, name in product(sound, tables):
        pd.testing.assert_frame_equal(pd.read_csv(folder / kind / name), tables[name], rtol=1e-3, atol=1e-5, obj=name)
    return outcomes


def succeeded(command, status, said, refusals, counts):
    found_faults = command.startswith("check") and status == 1
    return (status == 0 or found_faults) and not refusals and "Trying the CPU" not in said


@pytest.mark.skipif(not torch.accelerator.is_available(), reason="needs a GPU")
def test_commands_run_on_a_gpu(tmp_path):
    outcomes_of(tmp_path, {"real": [*for_both("real"), *commands()]})


def test_commands_run_on_stand_ins_for_both_kinds_of_gpu(tmp_path):
    """One test, since it starts one slow process."""
    sound = {"nvidia": [*for_both("nvidia")], "apple": [*for_both("apple"), *commands()]}
    outcomes = outcomes_of(tmp_path, sound, apple=[*NEEDS_MORE_THAN_APPLE_HAS, BROKEN, INSISTING])
    for kind, listed in sound.items():
        counts = {command: outcomes[kind][command]["counts"] for command in listed}
        assert [command for command in listed if ("operators" in counts[command]) != takes_device(command)] == []
        assert [command for command in listed if counts[command].get("waits in steps")] == []
        assert counts[listed[0]]["waits in steps"] == 0 < counts[listed[0]]["waits"]

    apple = outcomes["apple"]
    for command, reason in zip(NEEDS_MORE_THAN_APPLE_HAS, ["float64", "aten::geqrf"], strict=True):
        assert apple[command]["status"] == 0 and re.search(f"Trying the CPU.*{reason}", apple[command]["said"])
    assert apple[BROKEN]["status"] == 2 and apple[BROKEN]["said"].count("Trying the CPU") == 1
    assert apple[INSISTING]["status"] == 2 and "float64" in apple[INSISTING]["said"].splitlines()[-1]


CHECKPOINTING = """
import faulthandler, standin, torch
from torch.utils.checkpoint import checkpoint
from routelens.routing.kernels import trust
from routelens.routing.kernels.form import Form

standin.install()
votes, trial = (torch.ones(3).to(standin.NAME).requires_grad_() for _ in range(2))

def check(device, form):
    torch.autograd.grad(trial.square(), trial, trial.detach())

def layer(votes):
    if torch.is_grad_enabled():  # only as the backward pass recomputes the layer
        print(trust.passes(check, votes.device, Form(1, 1, 1)))
    return votes.square()

faulthandler.dump_traceback_later(30, exit=True)
checkpoint(layer, votes, use_reentrant=True).sum().backward()
"""


def test_a_kernels_first_check_does_not_hang_under_reentrant_checkpointing():
    script = f"import sys; sys.path.append({str(STANDIN.parent)!r}){CHECKPOINTING}"
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=300)
    assert (run.returncode, run.stdout) == (0, "True\n"), run.stderr


def test_apples_generator_is_seeded_and_put_back(monkeypatch):
    generator = torch.Generator().manual_seed(1)
    monkeypatch.setattr(torch.mps, "_get_default_mps_generator", lambda: generator)
    monkeypatch.setattr(torch._C, "_has_mps", True)
    with own_randomness([torch.device("mps", 0)], 5):
        assert generator.initial_seed() == 5
    assert generator.initial_seed() == 1


@pytest.mark.skipif(torch.backends.mps.is_available(), reason="needs a machine without Apple's GPU")
def test_apples_gpu_is_refused_where_there_is_none():
    with pytest.raises(routelens.InputError, match=r"there is no GPU for --device mps: .*; use --device cpu"):
        devices.find_device("mps")


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="needs a processor with AVX-512")
@pytest.mark.parametrize("capability", ["AVX2", "AVX512"])
def test_our_machine_code_keeps_to_the_registers_that_torch_uses(capability, monkeypatch):
    import llvmlite.binding as llvm

    def doubled(code, form, arguments):
        arguments.values.add(arguments.values.load(16))

    def noting_assembly(module, machine, create=llvm.create_mcjit_compiler):
        assembly.append(machine.emit_assembly(module))
        return create(module, machine)

    if not switch.INSTALLED["cpu"]:
        pytest.skip("the CPU kernels do not run on this platform")
    assembly, values = [], torch.ones(16)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    monkeypatch.setattr(llvm, "create_mcjit_compiler", noting_assembly)
    jit.launch(doubled, None, 1, values=values)
    assert (values == 2).all() and ("zmm" if capability == "AVX512" else "ymm") in assembly[0]
    assert capability == "AVX512" or "zmm" not in assembly[0]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine on which a GPU's code fails")
def test_auto_takes_the_cpu_where_torch_cannot_use_the_gpu(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    devices._runs.cache_clear()
    with caplog.at_level(logging.WARNING, "routelens"):
        assert devices.find_device() == devices.find_device() == torch.device("cpu")
    assert len(caplog.messages) == 1 and "cannot use the GPU" in caplog.text


def test_a_gpu_without_triton_is_used_after_one_notice(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setitem(sys.modules, "triton", None)
    devices._note_missing_triton.cache_clear()
    with caplog.at_level(logging.WARNING, "routelens"):
        assert devices.find_device("cuda") == devices.find_device("cuda:0") == torch.device("cuda", 0)
    assert len(caplog.messages) == 1 and "need Triton" in caplog.text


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
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    used = {name: devices.uses_bfloat16(name, torch.device("cpu")) for name in FIELDS["precision"].metadata["choices"]}
    assert used == {"auto": False, "fastest": has_it, "float32": False, "bfloat16": True}
