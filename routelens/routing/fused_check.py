"""The fused kernels' first-use check: against the float64 loop, on the device and for the form in hand."""

from typing import Any

import torch
from torch import Tensor

from routelens.kernels.switch import untraced
from routelens.routing.fused import by_loop
from routelens.routing.kernels.form import Form
from routelens.routing.kernels.ops import GIVEN, RESULTS
from routelens.routing.kernels.trust import passes, require_close

GAIN = 2.5  # The same code runs for every value of optim's λ. At 1, a kernel that ignored it would pass.


@untraced
def trusted(device: torch.device, dtype: torch.dtype, differentiable: bool, *form: Any) -> bool:
    return passes(compare, device, Form(*form), dtype, differentiable)


def compare(
    device: torch.device,
    form: Form,
    dtype: torch.dtype,
    differentiable: bool,
    iterations: int = 3,
    tolerance: float | None = None,
) -> None:
    """Raise ArithmeticError unless the kernel matches the loop on random votes, in results and in gradients."""
    generator = torch.Generator().manual_seed(0)

    def random(spread: float, *shape: int) -> Tensor:
        return (spread * torch.randn(shape, generator=generator, dtype=torch.float32)).to(device)

    # Votes so small that the logits stay near 1. Sharper links would amplify rounding, and hide an error in it.
    spread = form.dim**-0.5 / (GAIN if form.rule == "optim" else 1)
    spread *= min((form.outputs / form.inputs) ** 0.5, 1) if form.rule == "attention" else 1
    positions = 3 if form.inputs * form.channels <= 2**15 else 1  # in each of two images
    votes = random(1 if form.normalised else spread, 2, form.inputs, positions, form.channels).to(dtype).transpose(1, 2)
    affine = random(spread, 3, form.channels) / 2 if form.normalised else None
    initial = random(spread, 2 * positions, form.outputs, form.dim) if form.started else None
    weights = [random(1, 2 * positions, form.outputs, form.dim), random(1, 2 * positions)]
    settings = (form.outputs, form.rule, GAIN, form.selu, iterations)

    def results(route: Any, given: list[Any], *recorded: int) -> dict[str, Tensor]:
        leaves = {name: x.requires_grad_(differentiable) for name, x in zip(GIVEN, given, strict=True) if x is not None}
        found = dict(zip(RESULTS, route(*given, *settings, *recorded), strict=True))
        if differentiable:
            loss = (found["outputs"] * weights[0]).sum() + (found["entropy"] * weights[1]).sum()
            gradients = torch.autograd.grad(loss, list(leaves.values()))
            found |= {f"gradient of {name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}
        return found

    expected = results(by_loop, [x if x is None else x.double() for x in (votes, affine, initial)])
    require_close(results(torch.ops.routelens.route, [votes, affine, initial], iterations), expected, tolerance)
