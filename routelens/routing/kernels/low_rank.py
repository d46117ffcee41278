"""Products of votes on the CPU kernels, with the gradient of the votes written once for all of them.

What a product adds to that gradient is weights ⊗ poses, or that times the votes. Autograd would write each such term
at full size and add them up. Here a product hands back only the factors, as the gradients of placeholders that
`_Collect` made for it, and `_Collect` multiplies them all out in one pass.
"""

from typing import Any

import torch
from torch import Tensor

from routelens.kernels import switch
from routelens.routing.kernels import cpu_products
from routelens.routing.kernels.form import Form
from routelens.routing.kernels.products import Products
from routelens.routing.kernels.trust import passes, require_close

SLOTS = 32  # products served by one `_Collect`


def products_of(votes: Tensor) -> Products:
    on_cpu = votes.is_cpu and not torch.compiler.is_compiling() and switch.suits(votes)
    return LowRank(votes) if on_cpu and passes(compare, votes.device, Form(*votes.shape[-3:])) else Products(votes)


class LowRank(Products):
    def __init__(self, votes: Tensor) -> None:
        super().__init__(votes)
        self._link_shape, self._pose_shape = votes.shape[:-1], votes.shape[:-3] + votes.shape[-2:]
        self._slots: list[tuple[Tensor, ...]] = []

    def weighted_sum(self, weights: Tensor, about: Tensor | None) -> Tensor:
        if self._fits(weights, self._link_shape) and self._fits(about, self._pose_shape):
            return _Product.apply(True, self.votes, weights, about, *self._slot())
        return super().weighted_sum(weights, about)

    def agreement(self, poses: Tensor, about: Tensor | None) -> Tensor:
        if self._fits(poses, self._pose_shape) and self._fits(about, self._pose_shape):
            return _Product.apply(False, self.votes, poses, about, *self._slot())
        return super().agreement(poses, about)

    def _squared_distances(self, poses: Tensor) -> Tensor:
        return self.agreement(torch.ones_like(poses), poses)

    def _fits(self, operand: Tensor | None, shape: tuple[int, ...]) -> bool:
        """The kernels neither broadcast nor convert."""
        if operand is None:
            return True
        return operand.shape == shape and operand.dtype == torch.float32 and operand.is_cpu and switch.is_plain(operand)

    def _slot(self) -> tuple[Tensor | None, ...]:
        if not (self.votes.requires_grad and torch.is_grad_enabled()):
            return None, None, None
        if not self._slots:
            self._slots = _threes(_Collect.apply(self.votes, self._link_shape, self._pose_shape))
        return self._slots.pop()


def _threes(values: tuple[Any, ...]) -> list[tuple[Any, ...]]:
    return [values[start : start + 3] for start in range(0, len(values), 3)]


def _product(summing: bool, votes: Tensor, operand: Tensor, about: Tensor | None) -> Tensor:
    if torch.is_grad_enabled():  # within a backward pass that will itself be differentiated
        plain = Products(votes)
        return plain.weighted_sum(operand, about) if summing else plain.agreement(operand, about)
    return (cpu_products.weighted_sum if summing else cpu_products.agreement)(votes, operand, about)


class _Product(torch.autograd.Function):
    """A weighted sum if `summing`, else an agreement. Each is the other's gradient."""

    @staticmethod
    def forward(ctx: Any, summing: bool, votes: Tensor, operand: Tensor, about: Tensor | None, *slot: Any) -> Tensor:
        ctx.summing = summing
        ctx.save_for_backward(votes, operand, about)
        return _product(summing, votes, operand, about)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        votes, operand, about = ctx.saved_tensors
        _, slotted, operand_wanted, about_wanted = ctx.needs_input_grad[:4]
        weights, poses = (operand, gradient) if ctx.summing else (gradient, operand)
        of_operand = _product(not ctx.summing, votes, gradient, about) if operand_wanted else None
        of_about = None
        if about_wanted:
            of_about = 2 * poses * (about * weights.sum(-2).unsqueeze(-1) - _product(True, votes, weights, None))
        factors = (weights, poses, None) if about is None else (weights, -2 * poses * about, 2 * poses)
        return None, None, of_operand, of_about, *(factors if slotted else (None, None, None))


class _Collect(torch.autograd.Function):
    """Gives three placeholders for each product: for weights, for plain poses, and for poses times the votes."""

    @staticmethod
    def forward(ctx: Any, votes: Tensor, link_shape: Any, pose_shape: Any) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(votes)
        return tuple(
            votes.new_empty_strided(shape, [0] * len(shape)) for shape in [link_shape, pose_shape, pose_shape] * SLOTS
        )

    @staticmethod
    def backward(ctx: Any, *factors: Tensor | None) -> tuple[Tensor | None, None, None]:
        (votes,) = ctx.saved_tensors
        plain = [(weights, poses) for weights, poses, _ in _threes(factors) if poses is not None]
        times_votes = [(weights, poses) for weights, _, poses in _threes(factors) if poses is not None]
        if not plain:
            return None, None, None
        if torch.is_grad_enabled():
            return _multiplied_out(times_votes) * votes + _multiplied_out(plain), None, None
        return cpu_products.expanded(votes, times_votes, plain), None, None


def _multiplied_out(factors: cpu_products.Factors) -> Any:
    return sum(weights.unsqueeze(-1) * poses.unsqueeze(-3) for weights, poses in factors)


def compare(device: torch.device, form: Form, tolerance: float | None = None) -> None:
    """Raise ArithmeticError unless every product and gradient matches plain torch in float64."""
    generator = torch.Generator().manual_seed(0)
    shapes = {"votes": form[:3], "weights": form[:2], "poses": form[1:3], "about": form[1:3]}
    given = [torch.randn(2, *shape, generator=generator, dtype=torch.float32) for shape in shapes.values()]

    def results(kind: type[Products], dtype: torch.dtype) -> dict[str, Tensor]:
        votes, weights, poses, about = leaves = [x.to(dtype, copy=True).requires_grad_() for x in given]
        products = kind(votes)
        found = {
            "sum": products.weighted_sum(weights, None),
            "agreement": products.agreement(poses, None),
            "squared sum": products.weighted_sum(weights, about),
            "squared agreement": products.agreement(poses, about),
        }
        gradients = torch.autograd.grad(torch.stack([x.square().mean().sqrt() for x in found.values()]).sum(), leaves)
        return found | {f"gradient of {name}": x for name, x in zip(shapes, gradients, strict=True)}

    require_close(results(LowRank, torch.float32), results(Products, torch.float64), tolerance)
