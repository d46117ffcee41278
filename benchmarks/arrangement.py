"""The CPU time of `arrangement` beside that of the model's own forward passes, and its peak memory.

    python benchmarks/arrangement.py SWAPPED OTHER MODEL LIMIT [LIMIT ...]

MODEL is what `--model` takes, or the name of an architecture, which is then left untrained. Give rising limits: the
peak is that of the whole process so far.
"""

import resource
import sys
import time

import torch

import routelens
from routelens.cli.subject import open_model
from routelens.kernels.memory import keep_freed_memory
from routelens.parts.tiles import SIDE


def forward_seconds(model: torch.nn.Module, batches: list[int]) -> float:
    images, start = torch.rand(max(batches, default=0), 3, SIDE, SIDE), time.process_time()
    with torch.no_grad():
        for size in batches:
            model(images[:size])
    return time.process_time() - start


def main(swapped: str, other: str, name: str, *limits: str) -> None:
    keep_freed_memory()  # as the command does
    task = routelens.Task(("other", "face"), (3, SIDE, SIDE), SIDE)
    is_architecture = not set(name) & set(":.")
    model = (routelens.build(name, task, routelens.Routing()) if is_architecture else open_model(name, "cpu")).eval()
    forward_seconds(model, [16])
    for limit in map(int, limits):
        sizes: list[int] = []
        with model.register_forward_pre_hook(lambda _, inputs, sizes=sizes: sizes.append(len(inputs[0]))):
            start = time.process_time()
            routelens.arrangement(model, swapped, other, limit=limit)
            whole = time.process_time() - start
        alone = forward_seconds(model, sizes[1:])  # the first is the trial that finds the layers
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(f"{name}, {limit} faces: {whole:.1f} s, {whole / alone:.2f} times the forward passes; {peak:.0f} MB")


if __name__ == "__main__":
    main(*sys.argv[1:])
