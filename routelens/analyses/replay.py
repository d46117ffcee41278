"""One batch, run many times over without repeating the work that every run shares."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn

from routelens.analyses.passes import Pass, runs, vet_links
from routelens.capture import editing
from routelens.capture.discover.watch import Edit
from routelens.models import Network, capsule_layers


class Replay:
    """Every run draws the same random numbers, so that a model with a random start differs only by the edit."""

    def __init__(
        self, model: nn.Module, images: Tensor, iterations: int | None = None, seed: int = 0, vote_sums: bool = False
    ) -> None:
        self.model, self.images, self.seed = model, images, seed
        self.counts = None if iterations is None else [iterations]
        self.outputs: dict[str, Any] = {}
        with ExitStack() as hooks, self._rerunning([]):
            for name in _reusable_parts(model):
                hooks.enter_context(model.get_submodule(name).register_forward_hook(partial(self._keep, name)))
            [self.plain] = runs(model, images, self.counts, vote_sums=vote_sums)
        vet_links(model, self.plain.trace)

    def edited(self, edit: Edit, layers: Iterable[str]) -> Pass:
        """A run with `edit` applied in `layers`. Its trace may lack the layers before them."""
        chosen = set(layers)
        stages = {name.partition(".")[0] for name in chosen}

        def in_chosen(name: str, step: int, links: Tensor) -> Tensor:
            return edit(name, step, links) if name in chosen else links

        with self._rerunning(takewhile(lambda name: name not in stages, self.outputs)), editing(self.model, in_chosen):
            [each] = runs(self.model, self.images, self.counts)
        return each

    def sweep(self, counts: list[int], watch: Callable[[Pass], None]) -> None:
        """Show `watch` the run at each iteration count."""
        with self._rerunning(list(self.outputs)[:1]):
            for each in runs(self.model, self.images, counts):
                watch(each)

    def _keep(self, name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        self.outputs[name] = output

    @contextmanager
    def _rerunning(self, reused: Iterable[str]) -> Iterator[None]:
        """For a while, the `reused` parts of the model return what they did in the plain run."""
        with torch.random.fork_rng([self.images.device] if self.images.is_cuda else []), ExitStack() as patches:
            torch.manual_seed(self.seed)
            for name in reused:
                part = self.model.get_submodule(name)
                part.forward = lambda *inputs, name=name: self.outputs[name]
                patches.callback(delattr, part, "forward")
            yield


def _reusable_parts(model: nn.Module) -> list[str]:
    if not isinstance(model, Network):
        return []
    # Skipping a layer that draws random links would hand its draws to the next one.
    draws = any(layer.routing.links == "random" for layer in capsule_layers(model).values())
    return ["stem"] if draws else ["stem", *model.stage_names]
