"""What watching and checking add to a mixture of experts. Prints a table of docs/your-model.md.

python benchmarks/experts_capture.py [--rounds 3]
"""

import argparse
import resource
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import transformers
from harness import hardware, markdown
from torch import Tensor, nn

import routelens

VOCABULARY = 1000


def build(kernel: str, width: int) -> nn.Module:
    """OLMoE with 8 layers of 64 experts, of which each token takes 8."""
    config = transformers.OlmoeConfig(
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=width // 2,
        num_hidden_layers=8,
        num_attention_heads=4,
        num_experts=64,
        num_experts_per_tok=8,
        eos_token_id=None,
        use_cache=False,
        experts_implementation=kernel,
    )
    return transformers.OlmoeForCausalLM(config).eval()


def captured(model: nn.Module, batch: Tensor) -> None:
    with routelens.capture(model):
        model(batch)


def seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


@torch.no_grad()
def cost(model: nn.Module, rounds: int) -> dict[str, object]:
    """Every round has other tokens, so that the experts get other shares of them."""
    works = {"alone": model, "capture": partial(captured, model), "check": partial(routelens.check, model)}
    times: dict[str, list[float]] = {name: [] for name in works}
    routelens.check(model, torch.randint(VOCABULARY, (2, 4)))  # this pays for the imports
    for batch in torch.randint(VOCABULARY, (rounds, 8, 256)):
        for name, work in works.items():
            times[name].append(seconds(partial(work, batch)))
    alone = times.pop("alone")
    ratios = {name: statistics.median(b / a for a, b in zip(alone, each, strict=True)) for name, each in times.items()}
    return {"Alone, ms": 1e3 * statistics.median(alone), **{f"`{name}`": f"{x:.2f}×" for name, x in ratios.items()}}


@torch.no_grad()
def peak_memory() -> list[int]:
    """The peak never falls, so this must come first in the process."""
    model, batch, peaks = build("grouped_mm", 128), torch.randint(VOCABULARY, (8, 256)), []
    for work in (model, partial(routelens.check, model)):
        work(batch)
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)
    return peaks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    torch.manual_seed(0)
    torch.set_num_threads(1)
    print("Peak memory of the process in MB, after a forward pass and after `check`:", peak_memory())
    rows = [
        {"Experts run by": kernel, "Width": width, **cost(build(kernel, width), rounds)}
        for kernel in ("grouped_mm", "eager")
        for width in (128, 512)
    ]
    print(hardware(torch.device("cpu")), markdown(rows), sep="\n")


if __name__ == "__main__":
    main()
