"""CPU time of each command and public function, on 64 examples and on a large number, mostly 6,000.

    python benchmarks/commands.py [COMMAND ...] [functions] [start-up]

The models are tiny, so that what routelens adds to their own work shows. "Passes" is the time as a multiple of the
model's forward passes over the same examples. "Growth" is the power of the size by which the time grows: 1 is linear,
and less means that fixed costs, such as drawing, count. A command's row covers the function of the same name and its
plot. All run in this process, so only the last rows include start-up. The table goes to standard output, as Markdown.
`demo` is `train` and `report`, and `swap-faces` has a benchmark of its own. The workers of `reproduce` are not counted.
"""

import io
import logging
import os
import subprocess
import sys
from contextlib import chdir, redirect_stderr, redirect_stdout
from functools import cache, partial
from itertools import count
from math import log
from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time

import numpy as np
import torch
from harness import hardware, markdown
from PIL import Image
from torch import nn

import routelens
from routelens.cli import cli
from routelens.kernels.memory import keep_freed_memory
from routelens.user_code import find_name

SMALL, LARGE, PHOTOS = 64, 6000, 640  # the bundled sample has 600 test images
HERE = Path(__file__).resolve()
OWN = f"{HERE.parents[1] / 'tests/two_layers.py'}:Net"
MODELS = {"built-in": "built-in.pt", "own": OWN, "decoder": "decoder.pt", "scenes": "scenes.pt"}
MODELS |= {"built-in, colour": "colour.pt", "own, colour": OWN}
MODELS |= {"gate": f"{HERE}:Gate", "slots": f"{HERE}:Slots"}
BOTH, IN_COLOUR = ("built-in", "own"), ("built-in, colour", "own, colour")
ANALYSIS = "--model {model} --data {data} --limit {n} --out {out}"
SWAPPED = "--model {model} --swapped swapped --limit {n} --out {out}"
TRAIN = "--arch {arch} --data digits.npz --limit {n} --epochs 1 --record-limit 64 --validation 0.01 --out {out}.pt"
# The options of each command, its models, and its large size. Those that rerun the model often get fewer examples.
COMMANDS = {
    **dict.fromkeys(["evaluate", "entropy", "agreement", "measures", "gradients"], (ANALYSIS, BOTH, LARGE)),
    **dict.fromkeys(["mean-tree", "parse-tree", "capture", "link-overconfidence"], (ANALYSIS, BOTH, LARGE)),
    "analyze": (f"entropy agreement measures --by label {ANALYSIS}", BOTH, LARGE),
    "polarization": (ANALYSIS, BOTH, 2000),
    "intervene": (ANALYSIS, BOTH, 640),
    "robustness": (ANALYSIS, BOTH, 192),
    "report": (ANALYSIS, BOTH, 640),
    "check": ("--model {model} --data {data} --limit {n} --batch-size {n}", BOTH, 640),
    "over-training": ("built-in.steps --limit {n} --data {data} --out {out}", ["built-in"], 1280),
    "reconstructions": (ANALYSIS, ["decoder"], LARGE),
    "recovery": (ANALYSIS, ["scenes"], LARGE),
    "experts": (ANALYSIS, ["gate"], LARGE),
    "slots": (ANALYSIS, ["slots"], LARGE),
    "compositionality": (f"{SWAPPED} --face-class 0 --all-faces", IN_COLOUR, PHOTOS),
    "arrangement": (f"{SWAPPED} --other other --all-faces", IN_COLOUR, PHOTOS),
    "train": (TRAIN, BOTH, LARGE),
    "swap-parts": ("--in photos{n} --boxes boxes{n}.csv --out {out} --workers 1", [""], PHOTOS),
    "score-routers": ("dynamic em --out {out}", [""], None),
    "reproduce": ("study.toml --workers 1 --runs {out}", [""], None),
    "figures": ("", [""], None),
}
STUDY = """title = "A trial"
data = "sample"
settings = { arch = "capsnet-small", steps = 2, seeds = 1 }
models = { small = {} }
variants = { routed = {} }
"""


class Gate(nn.Module):
    """Sends each row of an image to two of four experts."""

    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(28, 4), nn.ModuleList(nn.Linear(28, 10) for _ in range(4))

    def forward(self, images):
        weights, chosen = self.gate(tokens := images.view(-1, 28)).softmax(-1).topk(2)
        mixed = torch.zeros(len(tokens), 10)
        for number, expert in enumerate(self.experts):
            rows, ranks = torch.where(chosen == number)
            mixed = mixed.index_add(0, rows, weights[rows, ranks, None] * expert(tokens[rows]))
        return mixed.view(len(images), 28, 10).mean(1)


class Slots(nn.Module):
    """Slot Attention over patches of 4 by 4 pixels."""

    def __init__(self):
        super().__init__()
        self.patches, self.start = nn.Conv2d(1, 16, 4, 4), nn.Parameter(torch.randn(4, 16))

    def forward(self, images):
        tokens, slots = self.patches(images).flatten(2).mT, self.start.expand(len(images), -1, -1)
        for _ in range(3):
            attention = (slots @ tokens.mT).softmax(1)
            slots = (attention / attention.sum(-1, keepdim=True)) @ tokens
        return slots


def grey(images):
    return images.mean(1, keepdim=True)


def forward(model, batches):
    for inputs, _ in batches:
        model(inputs)


def capture(model, batches):
    for inputs, _ in batches:
        with routelens.capture(model) as trace:
            model(inputs)
    routelens.save_trace(trace, "last.npz")


def editing(model, batches):
    with routelens.editing(model, lambda layer, step, links: links):
        forward(model, batches)


def monitor(model, batches):
    routelens.Monitor(model, batches, examples=None).step(0)


FUNCTIONS = {
    "capture, save_trace": capture,
    "editing": editing,
    "record": lambda model, batches: routelens.record(model, batches, f"{id(model)}-{len(batches)}.npz"),
    "load_trace": lambda model, batches: routelens.entropy(routelens.load_trace(f"{id(model)}-{len(batches)}.npz")),
    "Monitor": monitor,
    "agreement_by_image": routelens.agreement_by_image,
}
OUTS = (f"out{number}" for number in count())


def prepare():
    """Write the data, the checkpoints, and digits with three boxes each to stand for faces."""
    sample = routelens.load_data("sample")
    images, labels = np.resize(sample.stored, (LARGE, 1, 28, 28)), np.resize(sample.labels, LARGE)
    np.savez("digits.npz", x_train=images, y_train=labels, x_test=images, y_test=labels)
    brief = {"steps": 2, "record_limit": 8, "validation": 0.002, "device": "cpu"}
    small = {"arch": "capsnet-small", "size": 20, "data": "digits.npz", **brief}
    routelens.train("built-in.pt", keep_checkpoints=True, **small)
    routelens.train("decoder.pt", decoder=True, **small)
    np.savez("colour.npz", images=images.repeat(3, 1), labels=labels)
    routelens.train("colour.pt", **small | {"data": "colour.npz"})
    routelens.train("scenes.pt", arch="scene-caps", data="scenes", **brief)
    for n in (SMALL, PHOTOS):
        Path(f"photos{n}").mkdir()
        for row in range(n):
            Image.fromarray(np.roll(images[row, 0], row // len(sample))).save(f"photos{n}/{row}.png")
        boxes = (f"{row}.png,part{k},{3 + 8 * k},{4 + 6 * k},6,6\n" for row in range(n) for k in range(3))
        Path(f"boxes{n}.csv").write_text("image,part,x,y,width,height\n" + "".join(boxes))
    Path("other").mkdir()
    for row in range(SMALL):
        Image.fromarray(255 - images[row, 0]).save(f"other/{row}.png")
    routelens.swap_parts_in_folder(f"photos{PHOTOS}", f"boxes{PHOTOS}.csv", "swapped")
    Path("study.toml").write_text(STUDY)


@cache
def opened(kind):
    torch.manual_seed(0)
    return routelens.load(MODELS[kind]) if MODELS[kind].endswith(".pt") else find_name(MODELS[kind])().eval()


def data_of(kind):
    return {"scenes": "scenes", "built-in, colour": "colour.npz"}.get(kind, "digits.npz")


@cache
def batches_of(kind, n):
    dataset = routelens.load_data(data_of(kind))
    rows = [dataset[row % len(dataset)][:2] for row in range(n)]
    return list(torch.utils.data.DataLoader(rows, 64))


def cpu_seconds(work):
    """Child processes count too."""
    start = process_time() + sum(os.times()[2:4])
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        work()
    return process_time() + sum(os.times()[2:4]) - start


def run_command(name, kind, n):
    arch = OWN if kind == "own" else "capsnet-small --size 20"
    options = COMMANDS[name][0].format(model=MODELS.get(kind), arch=arch, data=data_of(kind), n=n, out=next(OUTS))
    options += f" --model-arg classes=2 --input-size 28 --prepare {HERE}:grey" * (kind == "own, colour")
    return cpu_seconds(partial(cli.main, [name, *options.split()], standalone_mode=False))


def run_function(function, kind, n):
    with torch.no_grad():
        return cpu_seconds(partial(function, opened(kind), batches_of(kind, n)))


def measured(name, run, kinds, large):
    """The first run is not timed, since it imports libraries. The forward passes are timed right beside the work."""
    if large:
        run(kinds[0], SMALL)
    for kind in kinds:
        row = {"Work": name, "Model": kind, "Small, s": run(kind, SMALL)}
        if large:
            row |= {"Large size": large, "Large, s": run(kind, large)}
            row["Growth"] = round(log(row["Large, s"] / row["Small, s"]) / log(large / SMALL), 2)
        if kind:
            one_example = min(run_function(forward, kind, 640) for _ in range(2)) / 640
            row["Passes, small"] = row["Small, s"] / (SMALL * one_example)
            row["Passes, large"] = row["Large, s"] / (large * one_example)
        print(*row.values(), file=sys.stderr)
        yield row


def rows(names):
    for name, (_, kinds, large) in COMMANDS.items():
        if name in names or not names:
            yield from measured(f"`{name}`", partial(run_command, name), kinds, large)
    for name, function in FUNCTIONS.items():
        if "functions" in names or not names:
            yield from measured(f"`{name}` in Python", partial(run_function, function), BOTH, LARGE)
    for line in ("--help", "entropy --model built-in.pt --limit 64") if "start-up" in names or not names else ():
        work = partial(subprocess.run, [sys.executable, "-m", "routelens", *line.split()], capture_output=True)
        yield {"Work": f"`{line.split()[0]}` in a new process", "Small, s": cpu_seconds(partial(work, check=True))}


def main(names):
    keep_freed_memory()  # as the command line does
    torch.set_num_threads(1)
    logging.disable()
    with TemporaryDirectory() as scratch, chdir(scratch):
        prepare()
        print(f"{markdown(list(rows(names)))}\n\n{hardware(torch.device('cpu'))}")


if __name__ == "__main__":
    main(sys.argv[1:])
