"""What several test files need."""

from functools import reduce
from pathlib import Path

import numpy as np
import pytest
import torch

import routelens
from routelens.analyses.analysis import find_analysis
from routelens.cli import main

SHARED = Path(__file__).resolve().parents[2] / "shared"


def shared(relative):
    """A path in the folder of outside test files, which sits beside the checkout. Skips without it."""
    if not (SHARED / relative).exists():
        pytest.skip(f"needs ../shared/{relative}")
    return SHARED / relative


def run_cli(*args):
    """Run a command in this process and return its exit status. Read what it printed with capsys."""
    with pytest.raises(SystemExit) as stopped:
        main([str(arg) for arg in args])
    return stopped.value.code


def refusal(capsys, *args):
    """Run a command that must exit with 2 and one line of error, and return that line."""
    capsys.readouterr()
    assert run_cli(*args) == 2
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == 1, lines
    return lines[0]


def untrained(arch, router="dynamic", size=28, channels=1, classes=10, iterations=3, **options):
    task = routelens.Task(tuple(map(str, range(classes))), (channels, size, size), size)
    return routelens.build(arch, task, routelens.Routing(router, iterations), **options)


def golden(name):
    with np.load(shared(f"science/golden/{name}.npz")) as file:
        return {key: torch.from_numpy(file[key]) if file[key].ndim else file[key].item() for key in file.files}


def captured(model, batches, iters=None, needs=routelens.Analysis.needs):
    """What an analysis is given: each batch at each iteration count, by rising count."""
    seen = []

    class Keep(routelens.Analysis):
        def update(self, batch):
            seen.append(batch)

    Keep.needs = needs
    routelens.analyze(model, batches, Keep, iters)
    return sorted(seen, key=lambda batch: batch.iterations or 0)


def measured(analysis, *layers, **options):
    """The merged `Result` of an analysis on some `LayerTrace`s, each a batch of the same layer."""
    first, *others = (routelens.analyze({"layer": each}, None, analysis, **options)[analysis] for each in layers)
    return reduce(routelens.Result.merge, others, first)


def sentence(analysis, table):
    return find_analysis(analysis)().summary(table)
