"""Where each input of a routed layer goes when the image is shifted. It is found by trial, for any layout of inputs."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, normalize

from routelens.capture.captured import CapturedBatch
from routelens.models.wrapping import named_modules

PROBES = 16  # images of noise
MOST_INPUTS = 2048  # of a layer that are followed
SAME = 0.6  # the correlation from which two inputs count as seeing the same place

Pairs = tuple[Tensor, Tensor]  # places among a layer's positions and inputs, before and after the shift


class InputFollower:
    """Finds where each input of a layer moves, by matching its responses to noise before and after the shift."""

    def __init__(self, model: nn.Module) -> None:
        self.modules = {name or "layer": module for name, module in named_modules(model)}
        self._found: dict[tuple[Any, ...], dict[str, Pairs]] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def pairs(self, run: Callable[[Tensor], CapturedBatch], like: Tensor, right: int, down: int) -> dict[str, Pairs]:
        """The pairs of each layer, for images shaped `like` these. A layer whose inputs do not move is left out."""
        if (key := (like.shape[1:], right, down)) not in self._found:
            channels, rows, columns = like.shape[1:]
            shape = PROBES, channels, rows // 3 + 1, columns // 3 + 1
            coarse = torch.rand(shape, generator=torch.Generator().manual_seed(0), device="cpu")
            noise = interpolate(coarse, (rows, columns), mode="bilinear").to(like)
            before, after = (self._responses(run, each) for each in (noise, noise.roll((down, right), (2, 3))))
            pairs = {name: _matched(before[name], after[name]) for name in before}
            self._found[key] = {name: each for name, each in pairs.items() if len(each[0])}
        return self._found[key]

    def _responses(self, run: Callable[[Tensor], CapturedBatch], images: Tensor) -> dict[str, Tensor]:
        """Each layer's response to the probes, as [positions · inputs, features].

        A dense layer has different weights at each place, so its input poses are compared instead of its links.
        """
        given: dict[str, Any] = {}

        def note(name: str, module: nn.Module, arguments: tuple[Any, ...]) -> None:
            given[name] = arguments[0] if arguments else None

        with ExitStack() as stack:
            for name, module in self.modules.items():
                stack.enter_context(module.register_forward_pre_hook(partial(note, name)))
            trace = run(images).trace
        responses = {}
        for name, layer in trace.items():
            values, poses = layer.links[-1], given.get(name)
            if values.ndim == 3 and isinstance(poses, Tensor) and poses.shape[:-1].numel() == values.shape[:-1].numel():
                values = poses
            values = values.reshape(PROBES, -1, values.shape[-1]).float()
            responses[name] = normalize((values - values.mean(0)).transpose(0, 1).flatten(1), eps=1e-30)
        return responses


def _matched(before: Tensor, after: Tensor) -> Pairs:
    places = torch.arange(0, len(before), -(-len(before) // MOST_INPUTS) | 1, device=before.device)
    likeness, best = (before[places] @ after.T).max(1)
    # An input that has left the image is most like its neighbour, whose own match is better.
    found = (likeness > SAME) & ((after[best] @ before.T).argmax(1) == places)
    return places[found], best[found]
