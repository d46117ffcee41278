"""Fused routing as two torch operators, which `torch.compile` and CUDA graphs can hold.

`votes` are [batch, positions, inputs, outputs · dim], in any order in memory; below, batch and positions are merged.
`affine` [3, outputs · dim] holds the mean, scale and shift of a batch norm, and `initial` is attention's start.
`gain` is optim's λ. Like `iterations`, it is read when the kernel runs, so a new value needs no compilation.
Nothing but the inputs is saved: the backward kernel routes again, while the votes are at hand.
"""

import math
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from routelens.routing.kernels.form import Form, dense

GIVEN, RESULTS = ("votes", "affine", "initial"), ("outputs", "entropy", "links", "poses", "vote_sums")
ROUTE, BACKWARD = "routelens::route", "routelens::route_backward"
_SCHEMA = "Tensor votes, Tensor? affine, Tensor? initial, int outputs, str rule, float gain, bool selu, int iterations"
torch.library.define(ROUTE, f"({_SCHEMA}, int recorded) -> (Tensor, Tensor, Tensor, Tensor, Tensor)")
torch.library.define(BACKWARD, f"(Tensor of_outputs, Tensor of_entropy, {_SCHEMA}) -> (Tensor, Tensor, Tensor)")


def backend(device: torch.device) -> Any:
    return import_module(f"routelens.routing.kernels.{'gpu' if device.type == 'cuda' else 'cpu'}")


def _empty_results(
    votes: Tensor,
    affine: Any,
    initial: Any,
    outputs: int,
    rule: str,
    gain: float,
    selu: bool,
    iterations: int,
    recorded: int,
) -> tuple[Tensor, ...]:
    """Outputs, and entropy in nats summed over inputs. If `recorded`: so many last links and poses, and Σ_i u_ij."""
    batch, positions, inputs, channels = votes.shape
    count, pose = batch * positions, (outputs, channels // outputs)
    kept = count if recorded else 0
    shapes = [(count, *pose), (count,), (recorded, kept, inputs, outputs), (recorded, kept, *pose), (kept, *pose)]
    return tuple(votes.new_empty(shape, dtype=torch.float32) for shape in shapes)


def _empty_gradients(
    of_outputs: Tensor, of_entropy: Tensor, votes: Tensor, affine: Any, initial: Any, *_: Any
) -> tuple[Tensor, ...]:
    """Of votes, affine and initial; empty where those are None."""
    others = (of_outputs.new_empty(0 if given is None else given.shape) for given in (affine, initial))
    return torch.empty_like(dense(votes)), *others


def _arguments(
    votes: Tensor, affine: Any, initial: Any, outputs: int, rule: str, gain: float, selu: bool, iterations: int
) -> dict[str, Any]:
    _, _, inputs, channels = votes.shape
    form = Form(inputs, outputs, channels // outputs, rule, affine is not None, selu, initial is not None)
    for given, size in [(affine, 3 * channels), (initial, votes.numel() // inputs)]:  # the kernels check no bounds
        if given is not None and (given.numel(), given.dtype, given.device) != (size, torch.float32, votes.device):
            raise ValueError(f"expected {size} float32 values on {votes.device}, beside votes {list(votes.shape)}")
    unused = votes.new_empty(0, dtype=torch.float32)
    affine, initial = (unused if given is None else given.contiguous() for given in (affine, initial))
    tensors = {"votes": dense(votes), "affine": affine, "initial": initial}
    return {"form": form, "iterations": iterations, "gain": gain, **tensors}


def _route(*given: Any) -> tuple[Tensor, ...]:
    arguments, results = _arguments(*given[:-1]), _empty_results(*given)
    if not 0 <= (recorded := given[-1]) <= arguments["iterations"]:
        raise ValueError(f"cannot record {recorded} of {arguments['iterations']} iterations")
    named = dict(zip(RESULTS, results, strict=True))
    backend(given[0].device).forward(**arguments, **named, recorded=recorded)
    # The first links are uniform, so the kernels never compute them.
    form = arguments["form"]
    if recorded == arguments["iterations"]:
        named["links"][0].fill_(1 / form.outputs)
    if arguments["iterations"] == 1:
        named["entropy"].fill_(form.inputs * math.log(form.outputs))
    return results


def _route_backward(of_outputs: Tensor, of_entropy: Tensor, *given: Any) -> tuple[Tensor, ...]:
    arguments = _arguments(*given)
    votes, form, kernels = arguments["votes"], arguments["form"], backend(of_outputs.device)
    of_votes, of_affine, of_initial = _empty_gradients(of_outputs, of_entropy, votes, *given[1:])
    # Each worker sums the gradients of scale and shift for itself. Atomic additions would not be reproducible.
    partial = of_outputs.new_zeros(kernels.workers(form, votes) if form.normalised else 0, 2, form.channels)
    incoming = {"of_outputs": of_outputs.contiguous(), "of_entropy": of_entropy.contiguous()}
    kernels.backward(**arguments, **incoming, of_votes=of_votes, of_affine=partial, of_initial=of_initial)
    if form.normalised:
        of_affine[1:] = partial.sum(0)
        of_affine[0] = -arguments["affine"][1] * of_affine[2]
    return of_votes, of_affine, of_initial


torch.library.impl(ROUTE, ("cpu", "cuda"), _route)
torch.library.impl(BACKWARD, ("cpu", "cuda"), _route_backward)
torch.library.register_fake(ROUTE, _empty_results)
torch.library.register_fake(BACKWARD, _empty_gradients)
