"""Replacing the links of capsules and slots while a pass runs."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from routelens.capture.discover.recorder import FROM_EDIT, Key, OpRecorder
from routelens.capture.discover.search import LayerSearch
from routelens.capture.discover.steps import Step
from routelens.errors import InputError

Edit = Callable[[str, int, Tensor], Tensor]


def edited(edits: list[Edit], name: str, step: int, links: Tensor) -> Tensor:
    shape = links.shape
    for edit in edits:
        try:
            links = edit(name, step, links)
        except Exception as error:
            error.add_note(FROM_EDIT)
            raise
        if not isinstance(links, Tensor) or links.shape != shape:
            gave = f"the shape {list(links.shape)}" if isinstance(links, Tensor) else type(links).__name__
            raise InputError(f"an edit of {name} gave {gave}, not a tensor of the shape {list(shape)}")
    return links


def steps_by_key(search: LayerSearch, keys: dict[int, Key]) -> dict[Key, tuple[str, int, Step]]:
    return {keys[step.node]: (layer.name, n, step) for layer in search.layers for n, step in enumerate(layer.steps)}


class StepEditor:
    """The recorder's `alter` that replaces links. `steps` come from an earlier pass that made the same calls."""

    def __init__(self, steps: dict[Key, tuple[str, int, Step]], edits: list[Edit], warn: Callable[[str], None]) -> None:
        self.steps, self.edit, self.warn = steps, partial(edited, edits), warn

    def __call__(self, recorder: OpRecorder, index: int, results: list[Tensor]) -> list[Tensor]:
        if recorder.keys[index] not in self.steps:
            return results
        name, number, step = self.steps[recorder.keys[index]]
        if step.unweighted:
            return [self._weighted_sum(recorder, index, name, step)]
        before = step.layout.read(results[0])
        links = self.edit(name, number, before.clone())
        if step.masked:  # padding stays out
            links = links * before.any(-1, keepdim=True)
        tensor = step.layout.write(results[0], links)
        shared = not all(span.stride or span.size == 1 for span in step.layout.spans)
        if shared and not torch.allclose(step.layout.read(tensor), links.to(before), rtol=1e-2, equal_nan=True):
            self.warn(
                f"{name} keeps one set of links for all examples or positions at some steps; "
                "there, the replacement for the first one serves for all"
            )
        return [tensor]

    def _weighted_sum(self, recorder: OpRecorder, index: int, name: str, step: Step) -> Tensor:
        """Apply edited links to a plain sum of the votes, by scaling each vote by its link over the uniform link."""
        node = recorder.nodes[index]
        votes, uniform = recorder.operands[node.operands[0]], 1 / step.layout.shape[-1]
        start = torch.full(step.layout.shape, uniform, device=votes.device)
        links = recorder.first_links[index] = self.edit(name, 0, start.clone())
        return node.rerun(lambda _: votes * step.layout.write(votes, links / start))
