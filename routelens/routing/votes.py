"""Votes u_ij, and the products of them in which routing spends its time."""

from collections.abc import Callable

import torch
from torch import Tensor

from routelens.routing.kernels.low_rank import products_of
from routelens.routing.kernels.products import Products


class Votes:
    """Wraps `tensor` [..., inputs, outputs, dim]. A router that keeps to these methods never copies it.

    With `about` [..., outputs, dim], the products are of the squared errors (u_ij − about_j)² in place of u_ij.
    """

    def __init__(self, tensor: Tensor, input_poses: Callable[[], Tensor] | None = None) -> None:
        self.given, self.shape = tensor, tensor.shape
        self.input_poses = input_poses  # a function, because few routers need them and some layers must pool them
        # bfloat16 rounds a link of 0.999 to 1, so routing is done in at least float32.
        self.dtype = torch.promote_types(tensor.dtype, torch.float32)
        self._with_gradients = torch.is_grad_enabled()
        self._tensor: Tensor | None = None
        self._products: Products | None = None

    def __repr__(self) -> str:
        return f"Votes({list(self.shape)})"

    @property
    def tensor(self) -> Tensor:
        if self._tensor is None:
            with torch.set_grad_enabled(self._with_gradients):  # whoever asks first must not decide for the rest
                self._tensor = self._computed()
        return self._tensor

    def weighted_sum(self, weights: Tensor, about: Tensor | None = None) -> Tensor:
        """Σ_i w_ij u_ij: [..., inputs, outputs] to [..., outputs, dim]."""
        return self._multiplier().weighted_sum(weights, about)

    def agreement(self, poses: Tensor, about: Tensor | None = None) -> Tensor:
        """u_ij · v_j: [..., outputs, dim] to [..., inputs, outputs]."""
        return self._multiplier().agreement(poses, about)

    def distances(self, poses: Tensor) -> Tensor:
        """|u_ij − v_j|: [..., outputs, dim] to [..., inputs, outputs]."""
        return self._multiplier().distances(poses)

    def lengths(self) -> Tensor:
        """|u_ij|: [..., inputs, outputs]."""
        return self.distances(self.tensor.new_zeros(self.shape[:-3] + self.shape[-2:]))

    def scaled(self, factors: Tensor) -> "Votes":
        """The votes f_ij u_ij, for `factors` [..., inputs, outputs]."""
        return ScaledVotes(self, factors)

    def filled(self, value: float) -> Tensor:
        """One `value` for each link: [..., inputs, outputs]."""
        return self.given.new_full(self.shape[:-1], value, dtype=self.dtype)

    def _computed(self) -> Tensor:
        return self.given.to(self.dtype)

    def _multiplier(self) -> Products:
        if self._products is None:
            self._products = products_of(self.tensor)
        return self._products


class ScaledVotes(Votes):
    """The factors move to the small side of a product where they can, so that no scaled copy is made."""

    def __init__(self, unscaled: Votes, factors: Tensor) -> None:
        super().__init__(unscaled.given, unscaled.input_poses)
        self.unscaled, self.factors = unscaled, factors

    def weighted_sum(self, weights: Tensor, about: Tensor | None = None) -> Tensor:
        return (
            self.unscaled.weighted_sum(weights * self.factors)
            if about is None
            else super().weighted_sum(weights, about)
        )

    def agreement(self, poses: Tensor, about: Tensor | None = None) -> Tensor:
        return self.unscaled.agreement(poses) * self.factors if about is None else super().agreement(poses, about)

    def _computed(self) -> Tensor:
        return self.factors.unsqueeze(-1) * self.unscaled.tensor


class NormalisedVotes(Votes):
    """Votes with their batch norm and SELU still to come, so that a fused kernel can apply those as it reads."""

    def __init__(self, given: Tensor, affine: Tensor, selu: bool) -> None:
        super().__init__(given)
        self.affine, self.selu = affine, selu  # affine: mean, scale and shift, [3, outputs · dim]

    def _computed(self) -> Tensor:
        mean, scale, shift = self.affine.unflatten(1, self.shape[-2:])
        votes = torch.addcmul(shift, self.given - mean, scale)
        return torch.selu_(votes) if self.selu else votes
