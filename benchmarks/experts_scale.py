"""What `analyze` adds to the forward pass of 8 layers of 64 experts, and its memory by tokens. For docs/experts.md.

python benchmarks/experts_scale.py [--widths 128 256 512] [--rounds 5] [--tokens 10000 1000000]
"""

import argparse
import multiprocessing
import statistics
import time
from collections.abc import Iterator

import torch
from experts_capture import VOCABULARY, build
from harness import hardware, markdown, peak_megabytes, resident_megabytes
from torch import Tensor, nn

import routelens

CPU, BATCH, LENGTH = torch.device("cpu"), 8, 256
BATCHES = 3  # in a round


def batches(count: int) -> Iterator[dict[str, Tensor]]:
    """Random tokens. The last example of each batch is half padding."""
    mask = torch.ones(BATCH, LENGTH, dtype=torch.long)
    mask[-1, LENGTH // 2 :] = 0
    for _ in range(count):
        yield {"input_ids": torch.randint(VOCABULARY, (BATCH, LENGTH)), "attention_mask": mask}


@torch.no_grad()
def alone(model: nn.Module, given: list[dict[str, Tensor]]) -> None:
    for batch in given:
        model(**batch)


def cost(width: int, rounds: int) -> dict[str, object]:
    """Medians of CPU time. The two take turns on the same batches, and every round has other tokens."""
    model, times = build("grouped_mm", width), []
    for _ in range(rounds):
        given, start = list(batches(BATCHES)), time.process_time()
        alone(model, given)
        middle = time.process_time()
        routelens.experts(model, given)
        times.append((middle - start, time.process_time() - middle))
    ratios = sorted(analysed / plain for plain, analysed in times)
    megabytes = [peak_megabytes(lambda run=run: run(model, given[:2]), CPU) for run in (alone, routelens.experts)]
    weights = sum(each.nbytes for each in model.parameters()) / 1e6
    return {
        "Width": width,
        "Forward pass, ms": 1e3 * statistics.median(plain for plain, _ in times) / BATCHES,
        "With `experts`": f"{statistics.median(ratios):.2f}× ({ratios[0]:.2f} to {ratios[-1]:.2f})",
        "Weights, MB": weights,
        "Peak of the pass, MB": weights + megabytes[0],
        "With `experts`, MB": weights + megabytes[1],
    }


def memory(tokens: int) -> dict[str, object]:
    """The peak size of a process that does nothing else."""
    torch.set_num_threads(1)
    results = routelens.analyze(
        build("grouped_mm", 32), batches(-(-tokens // (BATCH * LENGTH))), ["experts", "entropy"]
    )
    return {"Tokens": f"{results['experts'].table.tokens[0]:,}", "Process, MB": resident_megabytes("VmHWM")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--widths", type=int, nargs="*", default=[128, 256, 512])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, nargs="*", default=[10_700, 1_070_000])
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    print(hardware(CPU), markdown([cost(width, options.rounds) for width in options.widths]), sep="\n", flush=True)
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        print(markdown(pool.map(memory, options.tokens, chunksize=1)))


if __name__ == "__main__":
    main()
