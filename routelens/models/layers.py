"""Capsule layers: each makes votes in its own way, then hands them to the routing loop.

Poses are [batch, *positions, types, dim] and activations [batch, *positions, types].
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, normalize, pad

from routelens.errors import InputError
from routelens.kernels import switch
from routelens.models.symmetry import PLANE, P4Conv, Plane, PlaneConv
from routelens.routing import Routing, RoutingResult
from routelens.routing.dispatch import run
from routelens.routing.fused import RULES, takes
from routelens.routing.kernels.norm import can_fold, folded, has_hooks
from routelens.routing.maths import length
from routelens.routing.votes import NormalisedVotes, Votes
from routelens.routing.weights import LayerSizes, RouterWeights


class CapsuleLayer(nn.Module):
    """A routed layer. Calling it returns a `RoutingResult`, which is what `capture` listens for."""

    def __init__(self, inputs: int, input_dim: int, outputs: int, dim: int, routing: Routing | str | None) -> None:
        super().__init__()
        self.routing = Routing(routing) if isinstance(routing, str) else routing or Routing()
        self.input_dim = input_dim
        sizes = LayerSizes(inputs, input_dim, outputs, dim)
        self.learned = RouterWeights(self.routing.router, self.routing.options, sizes)

    def route(
        self, votes: Tensor | Votes, activations: Tensor | None, poses: Tensor | None = None, **computed: Tensor
    ) -> RoutingResult:
        """`poses` [..., inputs, input_dim] are what the votes were made from. `computed` are options of the router."""
        plan = self.routing
        votes = Votes(votes) if isinstance(votes, Tensor) else votes
        if poses is not None:
            votes.input_poses = poses.contiguous
        return run(plan, self.learned.router(plan.router, plan.options, computed, votes), votes, activations)

    def extra_repr(self) -> str:
        return f"{self.routing.router}, iterations={self.routing.iterations}, links={self.routing.links}"


class DenseCapsules(CapsuleLayer):
    """Every input capsule votes for every output, with one matrix for each pair of types.

    - `inputs`, `outputs`: the number of input types, and of output capsules.
    - `input_dim`, `dim`: the number of values in an input's pose, and in an output's.
    - `routing`: a `Routing`, or a router's name. The default is three iterations of dynamic routing.
    - `weight_std`: the standard deviation of the initial weights.
    - `shared_weights`: all input types share one matrix for each output.
    - `matrix_poses`: a pose is a square matrix, multiplied from the left, as in EM capsules.
    - `learned_start`: a linear map of the inputs gives the outputs before the first sum, as in capsule attention.

    Call it on poses `[batch, *positions, inputs, input_dim]`, and on their activations if those are not their lengths.
    Inputs at different positions share matrices, and are all routed together. It returns a `RoutingResult`, whose
    `outputs` are `[batch, outputs, dim]`.
    """

    def __init__(
        self,
        inputs: int,
        input_dim: int,
        outputs: int,
        dim: int = 16,
        routing: Routing | str | None = None,
        *,
        weight_std: float = 0.1,
        shared_weights: bool = False,
        matrix_poses: bool = False,
        learned_start: bool = False,
    ) -> None:
        super().__init__(inputs, input_dim, outputs, dim, routing)
        self.input_shape, self.matrix_poses = (inputs, input_dim), matrix_poses
        self.unit_weights = self.routing.router_class.unit_weights
        matrix = (round(dim**0.5),) * 2 if matrix_poses else (dim, input_dim)
        self.weight = nn.Parameter(weight_std * torch.randn(1 if shared_weights else inputs, outputs, *matrix))
        self.start = nn.Linear(inputs * input_dim, outputs * dim, bias=False) if learned_start else None

    def forward(self, poses: Tensor, activations: Tensor | None = None) -> RoutingResult:
        votes = self.votes(poses)
        activations = length(poses) if activations is None else activations
        computed = {}
        if self.start is not None:
            computed["initial"] = self.start(poses.flatten(1)).unflatten(1, votes.shape[-2:])
        return self.route(votes, activations.flatten(1), poses.flatten(1, -2), **computed)

    def votes(self, poses: Tensor) -> Tensor:
        if poses.ndim < 3 or poses.shape[-2:] != self.input_shape:
            types, dim = self.input_shape
            raise InputError(f"this layer takes poses [batch, *positions, {types}, {dim}], not {list(poses.shape)}")
        weight = normalize(self.weight, dim=(-2, -1)) if self.unit_weights else self.weight  # type: ignore[arg-type]
        if self.matrix_poses:
            matrices = poses.unflatten(-1, weight.shape[-2:])
            votes = torch.einsum("ijrk,...ikc->...ijrc", weight, matrices).flatten(-2)
        else:
            votes = torch.einsum("ijdk,...ik->...ijd", weight, poses)
        return votes.flatten(1, -3)


class ConvCapsules(CapsuleLayer):
    """The convolutional capsule layer of Venkataraman et al.

    One convolution, shared by all types of input capsule, and a batch norm make the votes. The input types are then
    routed to the output types, at each position by itself.

    - `input_dim`, `dim`: the number of values in an input's pose, and in an output's.
    - `outputs`: the number of output types.
    - `kernel`, `stride`, `padding`: those of the convolution.
    - `routing`: a `Routing`, or a router's name. The default is three iterations of dynamic routing.
    - `selu`: apply SELU to the votes.
    - `symmetry`: `P4()` from `routelens.models.symmetry` gives poses an axis of four rotations, after the batch.

    Call it on poses `[batch, rows, columns, types, input_dim]`. It returns a `RoutingResult`, whose `outputs` are
    `[batch, rows, columns, outputs, dim]` on the grid that the convolution leaves.
    """

    def __init__(
        self,
        input_dim: int,
        outputs: int,
        kernel: int,
        stride: int = 1,
        padding: int = 0,
        dim: int = 16,
        routing: Routing | str | None = None,
        *,
        selu: bool = False,
        symmetry: Plane = PLANE,
    ) -> None:
        super().__init__(1, input_dim, outputs, dim, routing)
        self.dim, self.kernel, self.stride, self.padding = dim, kernel, stride, padding
        self.input_axes = 5 + len(symmetry.axes)
        self.conv = symmetry.conv(input_dim, outputs * dim, kernel, stride, padding)
        self.norm = symmetry.batch_norm(outputs * dim)
        self.nonlinearity = nn.SELU() if selu else nn.Identity()
        self.window_max = symmetry.max_pool(kernel, stride, padding)

    def forward(self, poses: Tensor, activations: Tensor | None = None) -> RoutingResult:
        if poses.ndim != self.input_axes or poses.shape[-1] != self.input_dim:
            wanted = f"[batch, {'4, ' * (self.input_axes - 5)}rows, columns, types, {self.input_dim}]"
            raise InputError(f"this layer takes poses {wanted}, not {list(poses.shape)}")
        if self.routing.router in RULES:  # these never read activations
            return self.route(self._votes(poses), None)
        activations = length(poses) if activations is None else activations
        votes = self._votes(poses)
        votes.input_poses = partial(_window_mean, poses, self.kernel, self.stride, self.padding)
        return self.route(votes, self.window_max(activations.movedim(-1, 1)).movedim(1, -1))

    def votes(self, poses: Tensor) -> Tensor:
        return self._votes(poses).tensor

    def _votes(self, poses: Tensor) -> Votes:
        def as_votes(features: Tensor) -> Tensor:
            by_type = features.movedim(1, -1).unflatten(0, (poses.shape[0], poses.shape[-2]))
            return by_type.movedim(1, -2).unflatten(-1, (-1, self.dim))

        # [batch·types, dim, *positions], with dim last in memory, as the convolution then leaves its channels.
        each_type = poses.movedim(-2, 1).flatten(0, 1).contiguous().movedim(-1, 1)
        if not self._folds(poses):
            return Votes(as_votes(self.nonlinearity(self.norm(self.conv(each_type)))))
        conv: Any = self.conv
        features, affine = folded(self.norm, conv(each_type, biased=False), conv.bias)
        return NormalisedVotes(as_votes(features), affine, type(self.nonlinearity) is nn.SELU)

    def _folds(self, poses: Tensor) -> bool:
        """Whether to leave bias, norm and SELU to a fused kernel. That skips their modules and hooks."""
        stock = type(self.conv) in (PlaneConv, P4Conv) and self.conv.bias is not None
        if not (stock and can_fold(self.norm, self.nonlinearity) and takes(self.routing) and switch.allows(poses)):
            return False
        return len(poses) > 0 and not any(has_hooks(module) for module in (self.conv, self.norm, self.nonlinearity))


def _window_mean(poses: Tensor, kernel: int, stride: int, padding: int) -> Tensor:
    """Each type's mean pose over the window that its votes come from."""
    grids = poses.flatten(0, -5).flatten(-2).movedim(-1, 1)
    means = avg_pool2d(pad(grids, [padding] * 4), kernel, stride).movedim(1, -1)
    return means.unflatten(-1, poses.shape[-2:]).unflatten(0, poses.shape[:-4])


def capsule_layers(model: nn.Module) -> dict[str, CapsuleLayer]:
    return {name: module for name, module in model.named_modules() if isinstance(module, CapsuleLayer)}


def soften_first_links(stages: Iterable[nn.Module]) -> None:
    """Start leave-one-out routing at a high noise. A deep stack learns little through sharper links."""
    for stage in stages:
        for layer in capsule_layers(stage).values():
            if layer.routing.router == "leave-one-out" and "noise_shift" not in layer.routing.options:
                nn.init.constant_(layer.learned.get_parameter("noise_shift"), 2.0)


def routing_holders(model: nn.Module) -> dict[str, Any]:
    """The capsule layers, and whatever else runs by a plan in its `routing`."""
    return {name: x for name, x in model.named_modules() if isinstance(getattr(x, "routing", None), Routing)}


@contextmanager
def rerouted(model: nn.Module, **changes: Any) -> Iterator[None]:
    """Change how a model or one layer routes, for the length of a block: `with rerouted(model, iterations=10): ...`.

    The `changes` are fields of `Routing`.
    """
    before = {layer: layer.routing for layer in routing_holders(model).values()}
    if changes and not before:
        raise InputError(
            f"{type(model).__name__} has no routelens capsule layer, so it cannot take {', '.join(changes)}; "
            "`routelens intervene` and routelens.editing replace the links of any model, and iters= sets their count"
        )
    try:
        for layer, plan in before.items():
            layer.routing = plan.changed(**changes)
        yield
    finally:
        for layer, plan in before.items():
            layer.routing = plan
