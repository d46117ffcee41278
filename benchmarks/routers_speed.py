"""Measure the other routers against dynamic routing, and a training step of scene-caps against the plain loop.

python benchmarks/routers_speed.py [multiples] [scenes]
"""

import argparse
import copy
import time
from collections.abc import Iterator
from functools import partial
from statistics import geometric_mean

import numpy as np
import plain
import torch
from harness import Work, hardware, markdown, seconds
from speed import Row, both_ways_by
from torch import Tensor, nn

from routelens.data.batches import TrainingBatches
from routelens.kernels.memory import keep_freed_memory
from routelens.kernels.switch import kernels
from routelens.models import DenseCapsules, Network
from routelens.routing import traced
from routelens.training.process_group import ProcessGroup
from routelens.training.schedules import Schedule
from routelens.training.setup import complete, new_model, split_data
from routelens.training.step import LONG_RUN_FROM, Stepper

CPU = torch.device("cpu")
# Inputs, outputs and dim. The third, fifth and sixth played no part in tuning the kernels.
LAYERS = [(12, 12, 16), (16, 32, 16), (8, 8, 16), (32, 16, 16), (13, 7, 12), (24, 6, 4), (1152, 10, 16)]
ELEMENTS = 2**22


def multiples(rounds: int, routers: list[str]) -> Iterator[Row]:
    """`route` at 3 iterations with its entropy, forward and backward, as a multiple of dynamic routing's time."""
    rows = []
    for layer in LAYERS:
        positions = max(-(-ELEMENTS // np.prod(layer)), 32)
        votes = (0.3 * torch.randn(positions, *layer)).requires_grad_()
        times = seconds({name: partial(both_ways_by, name, votes) for name in ["dynamic", *routers]}, CPU, rounds)
        dynamic = times.pop("dynamic")
        rows.append({name: value / dynamic for name, value in times.items()})
        yield {"Votes": "x".join(map(str, votes.shape)), "Dynamic, ns": 1e9 * dynamic / votes.numel(), **rows[-1]}
    yield {"Votes": "Geometric mean"} | {name: geometric_mean(row[name] for row in rows) for name in routers}


class PlainDynamic(nn.Module):
    """A `DenseCapsules` with its weights, and dynamic routing as the papers' code has it."""

    def __init__(self, ours: DenseCapsules) -> None:
        super().__init__()
        self.weight = ours.weight

    def forward(self, poses: Tensor, activations: Tensor) -> plain.Routed:
        votes = torch.einsum("ijdk,bpik->bpijd", self.weight, poses).flatten(1, 2)
        return plain.Routed(plain.route(votes, 3)[0], None)


def scenes(rounds: int, routers: list[str]) -> Iterator[Row]:
    """A training step of scene-caps with its default settings, late in a run."""
    for router in ["dynamic", *routers]:
        settings, data = complete({"arch": "scene-caps", "data": "scenes", "router": router, "validation": 0.1}, None)
        training = split_data(settings, data)[0]
        ours = new_model(settings, training)
        theirs = copy.deepcopy(ours)
        if router == "dynamic":
            theirs.objects = PlainDynamic(theirs.objects)
        batches = TrainingBatches(training.dataset, training.rows, settings.batch_size, 0, CPU)
        schedule = Schedule(settings, batches.steps_per_epoch)
        work = {"eager": _step(theirs, batches, schedule, False), "ours": _step(ours, batches, schedule, True)}
        start = time.perf_counter()
        found = work["ours"]()
        first = time.perf_counter() - start
        torch.testing.assert_close(found, work["eager"](), rtol=1e-3, atol=1e-5)
        times = seconds(work, CPU, rounds)
        row: Row = {f"{name.capitalize()}, ms": 1000 * value for name, value in times.items()}
        yield {"Router": router, **row, "Gain": times["eager"] / times["ours"], "First step, ms": 1000 * first}


def _step(model: Network, batches: TrainingBatches, schedule: Schedule, with_kernels: bool) -> Work:
    """Without kernels, a router is its own file's broadcast products and sums."""
    stepper = Stepper(model, batches, schedule, ProcessGroup(CPU))

    def step() -> list[Tensor]:
        with kernels(with_kernels):
            statistics = stepper.gradients(LONG_RUN_FROM)
        stepper.update(LONG_RUN_FROM)
        return [statistics, *(each.grad for each in model.parameters() if each.grad is not None)]

    return step


def main() -> None:
    tables = {table.__name__: table for table in (multiples, scenes)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tables", nargs="*", help=f"of {', '.join(tables)}; both if none is named")
    parser.add_argument("--rounds", type=int, default=3, help="timings of which the best is taken")
    parser.add_argument("--routers", nargs="*", default=["em", "sda", "leave-one-out"], choices=traced.ROUTERS)
    options = parser.parse_args()
    if unknown := set(options.tables) - set(tables):
        parser.error(f"no table is called {', '.join(unknown)}")
    keep_freed_memory()
    print(f"{hardware(CPU)}; best of {options.rounds}")
    for table in [tables[name] for name in options.tables or tables]:
        torch.manual_seed(0)
        print(f"\n{table.__doc__}\n\n{markdown(list(table(options.rounds, options.routers)))}", flush=True)


if __name__ == "__main__":
    main()
