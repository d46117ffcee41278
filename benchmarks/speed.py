"""Measure routelens against the plain loop, eager and compiled, and print the tables of docs/speed.md.

python benchmarks/speed.py [TABLE ...] [--device cuda] [--out results.csv]
"""

import argparse
import multiprocessing
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import pandas as pd
import plain
import torch
from harness import Work, hardware, markdown, peak_megabytes, resident_megabytes, seconds
from shapes import SHAPES
from torch import Tensor, nn

import routelens
from routelens.data.batches import TrainingBatches
from routelens.data.dataset import Dataset
from routelens.devices import find_device
from routelens.kernels.memory import keep_freed_memory
from routelens.kernels.switch import kernels
from routelens.models import Network, capsule_layers
from routelens.routing.router import BASELINES, ROUTERS
from routelens.routing.weights import needs_training
from routelens.settings import Settings
from routelens.training.process_group import ProcessGroup
from routelens.training.schedules import Schedule
from routelens.training.step import Stepper

Row = dict[str, object]
TASKS = {
    "caps1": (1, 32, 10),
    "face-caps2": (3, 128, 2),
    "capsnet": (1, 28, 10),
    "capsnet-small": (1, 28, 10),
    "resnet34-caps": (3, 32, 10),
}


@dataclass
class Bench:
    device: torch.device
    batch: int
    rounds: int
    compiling: bool

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def milliseconds(self, contenders: dict[str, Work]) -> dict[str, float]:
        taken = seconds(contenders, self.device, self.rounds)
        torch.compiler.reset()  # or a later row would meet the limit on recompiling, and quietly run eagerly
        return {name: 1000 * value for name, value in taken.items()}

    def compiled(self, function: Callable) -> Callable:
        return torch.compile(function, mode="reduce-overhead" if self.on_gpu else None, fullgraph=True, dynamic=False)

    def model(self, arch: str, router: str = "dynamic", iterations: int = 3) -> Network:
        channels, size, classes = TASKS[arch]
        torch.manual_seed(0)
        task = routelens.Task(tuple(map(str, range(classes))), (channels, size, size), size)
        return routelens.build(arch, task, routelens.Routing(router, iterations)).to(self.device)

    def batches(self, model: Network, images: int) -> list[tuple[Tensor, Tensor]]:
        pixels = torch.randint(256, (images, *model.task.image_shape), dtype=torch.uint8)
        labels = torch.randint(len(model.task.classes), (images,))
        return list(zip(pixels.split(self.batch), labels.split(self.batch), strict=True))

    def training_step(self, model: Network, fast: bool, entropy_weight: float = 0.4) -> Work:
        """A step of `routelens train`. If `fast`, it is compiled, and on a GPU in bfloat16 with CUDA graphs."""
        settings = Settings(
            batch_size=self.batch,
            entropy_weight=entropy_weight,
            compile="on" if fast else "off",
            precision="auto" if fast else "float32",
        )
        images, labels = self.batches(model, self.batch)[0]
        dataset = Dataset(images.numpy(), labels.numpy(), model.task.classes)
        batches = TrainingBatches(dataset, np.arange(self.batch), self.batch, 0, self.device)
        stepper = Stepper(model, batches, Schedule(settings, 1), ProcessGroup(self.device))
        return lambda: (stepper.gradients(0), stepper.update(0))


def against_baselines(times: dict[str, float]) -> Row:
    ours = min(value for name, value in times.items() if name.startswith("ours"))
    gains = {f"Gain on {name}": times[name] / ours for name in ("eager", "compiled") if name in times}
    return {f"{name.capitalize()}, ms": value for name, value in times.items()} | gains


def routing(bench: Bench) -> Iterator[Row]:
    """Dynamic routing with its entropy, forward and backward, in float32. Each side has the layout that it prefers."""

    def theirs(votes: Tensor, iterations: int) -> tuple[Tensor, Tensor]:
        outputs, links = plain.route(votes, iterations)
        return outputs, plain.entropy(links)

    def ours(votes: Tensor, iterations: int) -> tuple[Tensor, Tensor]:
        result = routelens.route(votes, "dynamic", iterations)
        return result.outputs, result.entropy.mean()

    def both_ways(route: Callable, votes: Tensor, iterations: int) -> None:
        results = route(votes, iterations)
        torch.autograd.grad(results, votes, [result.detach() for result in results])

    rows = []
    for shape in SHAPES:
        size = (bench.batch, shape.side, shape.side, shape.inputs, shape.outputs, shape.dim)
        votes = (0.3 * torch.randn(size, device=bench.device)).requires_grad_()
        positions_last = votes.detach().permute(0, 3, 4, 5, 1, 2).contiguous().requires_grad_()
        torch.testing.assert_close(ours(votes[:2], 3)[1], theirs(positions_last[:2], 3)[1])
        routes = {"eager": (theirs, positions_last), "ours": (ours, votes)}
        if bench.compiling:
            routes["compiled"] = (bench.compiled(theirs), positions_last)
            routes |= {"ours in a CUDA graph": (bench.compiled(ours), votes)} if bench.on_gpu else {}
        work = {name: partial(both_ways, *route, shape.iterations) for name, route in routes.items()}
        times = bench.milliseconds(work)
        memory = {f"{name.capitalize()}, MB": peak_megabytes(work[name], bench.device) for name in ("eager", "ours")}
        rows.append({"Shape": str(shape), **against_baselines(times), **memory})
        yield rows[-1]
    gains = [name for name in rows[0] if name.startswith("Gain")]
    yield {"Shape": "Geometric mean"} | {name: geometric_mean(row[name] for row in rows) for name in gains}


def steps(bench: Bench) -> Iterator[Row]:
    """A training step with the entropy loss and Adam. Ours runs as a long `train` does on that device."""
    # If it may put channels last, torch 2.13's CPU code for the baseline's backward pass corrupts the heap.
    import_module("torch._inductor.config").layout_optimization = bench.on_gpu
    for arch in ("caps1", "face-caps2"):
        model = bench.model(arch)
        work = {"eager": bench.training_step(plain.convolutional(model), fast=False)}
        if bench.compiling:
            work["compiled"] = bench.training_step(plain.convolutional(model), fast=True)
        work["ours"] = bench.training_step(model, fast=bench.on_gpu and bench.compiling)
        times = bench.milliseconds(work)
        memory = {"Eager, MB": peak_megabytes(work["eager"], bench.device)}
        # A CUDA graph keeps its memory between calls, so ours is measured without one.
        memory["Ours, MB"] = peak_megabytes(bench.training_step(model, fast=False), bench.device)
        yield {"Model": arch, **against_baselines(times), **memory}


def both_ways_by(router: str, votes: Tensor) -> None:
    result = routelens.route(votes, router)
    torch.autograd.grad(result.outputs.sum() + result.entropy.sum(), votes)


def calibrated(bench: Bench) -> Iterator[Row]:
    """A training step with calibrated routing, as a multiple of one with dynamic routing."""
    for arch in ("capsnet", "caps1", "face-caps2"):
        models = {name: bench.model(arch, name.split()[0]) for name in ("dynamic", "calibrated", "calibrated detached")}
        for layer in capsule_layers(models["calibrated detached"]).values():
            layer.routing = layer.routing.changed(detach_links=True)
        fast = bench.on_gpu and bench.compiling
        times = bench.milliseconds({name: bench.training_step(model, fast, 0.0) for name, model in models.items()})
        dynamic = times.pop("dynamic")
        yield {"Model": arch, "Dynamic, ms": dynamic} | {name.capitalize(): ms / dynamic for name, ms in times.items()}


def routers(bench: Bench) -> Iterator[Row]:
    """Nanoseconds for each vote element: `route` at 3 iterations with its entropy, forward and backward."""
    shapes = {
        "Small": (2, 40, 6, 8),
        "Usual": (bench.batch, 30, 12, 12, 16),
        "Ten times": (bench.batch, 300, 12, 12, 16),
    }
    votes = {name: (0.3 * torch.randn(size, device=bench.device)).requires_grad_() for name, size in shapes.items()}

    for router in [*(name for name in ROUTERS if not needs_training(name)), *BASELINES]:
        times = bench.milliseconds({name: partial(both_ways_by, router, each) for name, each in votes.items()})
        yield {"Router": router} | {name: 1e6 * times[name] / each.numel() for name, each in votes.items()}


class Pooled(nn.Linear):
    def forward(self, features: Tensor) -> Tensor:
        return super().forward(features.mean((2, 3)))


def heads(bench: Bench) -> Iterator[Row]:
    """A training step of resnet34-caps at 10 iterations, against its backbone with a linear classifier."""
    fast = bench.on_gpu and bench.compiling
    for router in ("dynamic", "em", "optim", "group", "attention"):
        model, donor = bench.model("resnet34-caps", router, 10), bench.model("resnet34-caps")
        backbone = Network(model.task, donor.stem[:-1], {}, Pooled(512, 10)).to(bench.device)
        models = {"backbone": backbone, "ours": model}
        times = bench.milliseconds({name: bench.training_step(each, fast, 0.0) for name, each in models.items()})
        ratio = times["ours"] / times["backbone"]
        yield {"Router": router, "Backbone, ms": times["backbone"], "With capsules, ms": times["ours"], "Ratio": ratio}


@torch.no_grad()
def forward(model: Network, batches: list, device: torch.device) -> None:
    for images, _ in batches:
        model(images.to(device))


def captured(model: Network, batches: list, device: torch.device) -> None:
    with routelens.capture(model):
        forward(model, batches, device)


def analyses(bench: Bench) -> Iterator[Row]:
    """The time of capture and of each analysis over four batches, as a multiple of our own forward pass."""
    for arch in ("capsnet", "caps1", "face-caps2"):
        model = bench.model(arch).eval()
        given = (model, bench.batches(model, 4 * bench.batch))
        work = {each.__name__: partial(each, *given, bench.device) for each in (forward, captured)}
        work |= {name: partial(getattr(routelens, name), *given) for name in ("polarization", "entropy", "agreement")}
        times = bench.milliseconds(work)
        base = times.pop("forward")
        yield {"Model": arch, "Forward, ms": base} | {name.capitalize(): value / base for name, value in times.items()}


def sweep(bench: Bench) -> Iterator[Row]:
    """Polarization at 1 to 10 iterations, of capsnet and of the same in plain PyTorch, against rerunning the latter."""
    model = bench.model("capsnet").eval()
    theirs = plain.CapsNet(model)
    models = {"Built in": model, "Your own": theirs}

    @torch.no_grad()
    def rerun(batches: list[Tensor]) -> None:
        for theirs.iterations in range(1, 11):
            for images in batches:
                theirs(images)[1].histc(50, 0, 1).cpu()

    for count in (1, 8):
        batches = [images.to(bench.device) / 255 for images, _ in bench.batches(model, count * bench.batch)]
        sweeps = {name: partial(routelens.polarization, each, batches, "1..10") for name, each in models.items()}
        times = bench.milliseconds({"By hand": partial(rerun, batches), **sweeps})
        gains = {f"{name}, gain": times["By hand"] / times[name] for name in sweeps}
        yield {"Images": count * bench.batch} | {f"{name}, ms": value for name, value in times.items()} | gains


def _peak_of_analyses(bench: Bench, arch: str, own: bool, iterations: int | str, images: int) -> float:
    model = bench.model(arch)
    batches = bench.batches(model, images)
    model = plain.CapsNet(model) if own else model
    routelens.analyze(model, (x / 255 for x, _ in batches), ["entropy", "polarization"], iterations)
    if bench.on_gpu:
        return torch.cuda.max_memory_allocated(bench.device) / 1e6
    return resident_megabytes("VmHWM") - sum(pixels.nbytes for pixels, _ in batches) / 1e6


def memory(bench: Bench) -> Iterator[Row]:
    """The peak memory in MB of a fresh process that runs entropy and polarization, less its images."""
    jobs = [(3, bench.batch), (100, bench.batch), (300, bench.batch), (3, 40 * bench.batch), ("1..10", bench.batch)]
    for name, *model in [("caps1", "caps1", False), ("capsnet", "capsnet", False), ("plain PyTorch", "capsnet", True)]:
        peaks = {job: in_fresh_process(_peak_of_analyses, bench, *model, *job) for job in jobs}
        yield {"Model": name} | {f"{count} iterations, {images} images": mb for (count, images), mb in peaks.items()}


def monitor(bench: Bench) -> Iterator[Row]:
    """What one look of a `Monitor` adds to 100 training steps, in a plain loop with Adam."""
    capsnet, small = bench.model("capsnet"), bench.model("capsnet-small")
    models = {"capsnet": capsnet, "capsnet in plain PyTorch": plain.CapsNet(capsnet), "capsnet-small": small}
    for name, model in (models | {"caps1": bench.model("caps1")}).items():
        batches = [
            (x.to(bench.device) / 255, y.to(bench.device))
            for x, y in bench.batches(model if name == "caps1" else capsnet, 256)
        ]
        optimizer, watching = torch.optim.Adam(model.parameters()), routelens.Monitor(model, batches)
        times = bench.milliseconds(
            {"step": partial(_plain_step, model, optimizer, *batches[0]), "look": partial(watching.look, 0)}
        )
        yield {
            "Model": name,
            "Step, ms": times["step"],
            "Look, ms": times["look"],
            "Added, %": times["look"] / times["step"],
        }


def _plain_step(model: nn.Module, optimizer: torch.optim.Optimizer, images: Tensor, labels: Tensor) -> None:
    scores = model(images)
    nn.functional.cross_entropy(scores[0] if isinstance(scores, tuple) else scores, labels).backward()
    optimizer.step()
    optimizer.zero_grad()


def _first_call(bench: Bench, size: tuple[int, ...]) -> Row:
    keep_freed_memory()
    votes = (0.3 * torch.randn(size, device=bench.device)).requires_grad_()

    def call(fused: bool) -> None:
        with kernels(fused):
            both_ways_by("dynamic", votes)

    call(False)
    start = time.perf_counter()
    call(True)
    first = 1000 * (time.perf_counter() - start)
    times = bench.milliseconds({"Later calls, ms": partial(call, True), "Without kernels, ms": partial(call, False)})
    return {"Votes": "x".join(map(str, size)), "First call, ms": first, **times}


def first_call(bench: Bench) -> Iterator[Row]:
    """What compiling and checking the kernels adds to the first forward and backward pass of a process."""
    for size in [(52, 32, 10, 16), (bench.batch, 49, 16, 32, 16)]:
        yield in_fresh_process(_first_call, bench, size)


def in_fresh_process(function: Callable, *arguments: object) -> object:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


TABLES = {
    table.__name__: table
    for table in (routing, routers, steps, calibrated, heads, analyses, sweep, memory, monitor, first_call)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tables", nargs="*", help=f"of {', '.join(TABLES)}; all if none is named")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5, help="timings of which the best is taken")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which takes minutes")
    parser.add_argument("--stock-allocator", action="store_true", help="let glibc return freed memory, on both sides")
    parser.add_argument("--out", type=Path, help="also write the rows to this CSV file")
    options = parser.parse_args()
    if unknown := set(options.tables) - set(TABLES):
        parser.error(f"no table is called {', '.join(unknown)}")
    if not options.stock_allocator:
        keep_freed_memory()
    bench = Bench(find_device(options.device), options.batch, options.rounds, not options.no_compile)
    about = {"hardware": hardware(bench.device), "batch": bench.batch}
    print(f"{about['hardware']}; batch {bench.batch}; best of {bench.rounds}")
    everything = []
    for name in options.tables or TABLES:
        torch.manual_seed(0)
        rows = []
        for row in TABLES[name](bench):
            rows.append(row)
            everything.append({"table": name, **about, **row})
            if options.out:  # row by row, since a borrowed GPU may be taken back
                pd.DataFrame(everything).to_csv(options.out, index=False)
        print(f"\n{TABLES[name].__doc__}\n\n{markdown(rows)}", flush=True)


if __name__ == "__main__":
    main()
