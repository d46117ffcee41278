"""What `capture` adds to the forward pass of a model that is not ours. Prints the table of docs/your-model.md.

python benchmarks/foreign_capture.py [--rounds 21]
"""

import argparse
import copy
import statistics
import time
from functools import partial

import plain
import torch
from harness import Work, hardware, markdown
from torch import Tensor, nn

import routelens


class Dense(nn.Module):
    def __init__(self, inputs: int = 1152) -> None:
        super().__init__()
        self.weight = nn.Parameter(0.1 * torch.randn(inputs, 10, 16, 8))

    def forward(self, poses: Tensor) -> Tensor:
        return plain.route(torch.einsum("ijdk,bik->bijd", self.weight, poses), 3)[0]


class CapsNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem, self.digits = nn.Sequential(nn.Conv2d(1, 256, 9), nn.ReLU(), nn.Conv2d(256, 256, 9, 2)), Dense()

    def forward(self, images: Tensor) -> Tensor:
        return self.digits(plain.squash(self.stem(images).view(len(images), -1, 8), 2))


class Convolutional(nn.Module):
    """Venkataraman et al.'s capsule layer, from 16 types to 16."""

    def __init__(self) -> None:
        super().__init__()
        self.votes = nn.Sequential(nn.Conv2d(16, 256, 3), nn.BatchNorm2d(256))

    def forward(self, poses: Tensor) -> Tensor:
        votes = self.votes(poses.flatten(0, 1))
        return plain.route(votes.view(len(poses), 16, 16, 16, *votes.shape[2:]), 3)[0]


CASES = {
    "Sabour's CapsNet": (CapsNet, (1, 28, 28), (64, 32, 8, 1)),
    "Three convolutional capsule layers": (
        lambda: nn.Sequential(*(Convolutional() for _ in range(3))),
        (16, 16, 9, 9),
        (64,),
    ),
    "One dense layer of 1,152 inputs": (Dense, (1152, 8), (64,)),
    "One dense layer of 16 inputs": (partial(Dense, 16), (16, 8), (64,)),
}


def watched(model: nn.Module, inputs: Tensor) -> Tensor:
    with routelens.capture(model):
        return model(inputs)


def timed(work: Work) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def identical(model: nn.Module, inputs: Tensor) -> bool:
    outputs = [model(inputs), watched(model, inputs)]
    gradients = [torch.autograd.grad(each.square().sum(), list(model.parameters())) for each in outputs]
    return torch.equal(*outputs) and all(map(torch.equal, *gradients))


@torch.no_grad()
def cost(model: nn.Module, inputs: Tensor, rounds: int) -> dict[str, object]:
    """The two take turns in either order, and the ratio is the median over pairs."""
    contenders = [partial(model, inputs), partial(watched, model, inputs)]
    pairs = [[timed(work) for work in contenders[::order]][::order] for order in (1, -1) * (rounds // 2 + 1)][1:]
    alone = statistics.median(pair[0] for pair in pairs)
    first = statistics.median(timed(partial(watched, copy.deepcopy(model), inputs)) for _ in range(3))
    ratio = statistics.median(b / a for a, b in pairs)
    return {"Alone, ms": 1e3 * alone, "Watched": f"{ratio - 1:+.1%}", "First pass": f"{first / alone - 1:+.0%}"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21)
    rounds = parser.parse_args().rounds
    torch.manual_seed(0)
    torch.set_num_threads(1)  # with more, the scheduler's noise is larger than what is measured
    rows = []
    for name, (build, shape, batches) in CASES.items():
        for batch in batches:
            model, inputs = build().eval(), torch.rand(batch, *shape)
            same = identical(model, inputs)
            rows.append({"Model": name, "Batch": batch, **cost(model, inputs, rounds), "Bit-identical": same})
    print(hardware(torch.device("cpu")), markdown(rows), sep="\n")


if __name__ == "__main__":
    main()
