"""Venkataraman et al.'s derivation: a capsule is an AND of children, and each child an OR of its possible parents."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from routelens.analyses.agreement import winners
from routelens.capture.scores import NO_ANSWER
from routelens.capture.sensitivity import Grounds, Link, Sensitivity
from routelens.routing.maths import shares

Node = dict[str, Any]
BRANCHES = 3  # a level is at most this many times as wide as the one above, so that there is room to branch below


class Derivation:
    def __init__(self, sensitivity: Sensitivity, label: int) -> None:
        self.sensitivity, self.label = sensitivity, label
        self.support = sensitivity.support(label)
        self.links = {name: shares(links.detach()[0]) for name, links in sensitivity.links.items()}

    def grow(self, width: int) -> Node:
        """Level by level. Each capsule keeps its best child, and the rest of the room goes to the best of all."""
        root = self._root()
        level = [root]
        while level:
            offers = [
                (rank > 0, -float(self.support[node["layer"]][link]), place, link)
                for place, node in enumerate(level)
                for rank, link in enumerate(self._children(node)[:width])
            ]
            is_lowest = all(node["layer"] == next(iter(self.links)) for node in level)
            room = width if is_lowest else min(width, BRANCHES * len(level))
            for *_, place, link in sorted(offers)[:room]:
                level[place]["children"].append(self._or_node(level[place]["layer"], link))
            level = [child["source"] for node in level for child in node["children"] if child["source"]]
        return root

    def _root(self) -> Node:
        """The class's capsule, or where the last layer has no class capsules, the one that the score leans on most.

        Where the classes are the outputs of all layers in turn, as in a scene of two levels, it may be in any layer.
        """
        capsules = [(name, output) for name, links in self.links.items() for output in range(links.shape[-1])]
        if len(capsules) == len(self.sensitivity.scores) and all(links.ndim == 2 for links in self.links.values()):
            return self._and_node(capsules[self.label][0], capsules[self.label][1:])
        layer, support = [*self.support.items()][-1]
        weights = support.abs().sum(-2)
        if weights.shape[-1] == len(self.sensitivity.scores):
            return self._and_node(layer, (*_argmax(weights[..., self.label]), self.label))
        return self._and_node(layer, _argmax(weights))

    def _children(self, node: Node) -> list[Link]:
        """The links of the children whose strongest parent is `node`, by falling support. A tie is no choice.

        Where all choose other parents, as they may under a linear read-out, those stand in.
        """
        position, output = tuple(node["position"]), node["output"]
        parents = torch.from_numpy(winners(self.links[node["layer"]][position]))
        node["chosen_by"] = int((parents == output).sum())
        inputs = (parents == output if node["chosen_by"] else parents != NO_ANSWER).nonzero().flatten()
        order = self.support[node["layer"]][position].cpu()[inputs, output].argsort(descending=True, stable=True)
        return [(*position, child, output) for child in inputs[order].tolist()]

    def _and_node(self, layer: str, capsule: tuple[int, ...]) -> Node:
        activations = self.sensitivity.trace[layer].activations
        return {
            "kind": "and",
            "layer": layer,
            "position": list(capsule[:-1]),
            "output": capsule[-1],
            "activation": None if activations is None else float(activations.detach()[0][capsule]),
            "inputs": self.links[layer].shape[-2],
            "outputs": self.links[layer].shape[-1],
            "chosen_by": 0,
            "children": [],
        }

    def _or_node(self, layer: str, link: Link) -> Node:
        grounds = self.sensitivity.grounds(layer, link, self.label)
        return {
            "kind": "or",
            "input": link[-2],
            "link": float(self.links[layer][link]),
            "alternatives": self.links[layer][link[:-1]].tolist(),
            "support": float(self.support[layer][link]),
            "region": grounds.region and list(grounds.region),
            "source": self._source(grounds),
        }

    def _source(self, grounds: Grounds) -> Node | None:
        """Of the capsules in the layers just below, the one on which the vote depends most."""
        below = {name: weights for name, weights in grounds.capsules.items() if weights.max() > 0}
        unvisited = list(below)
        while len(unvisited) > 1:  # a layer that feeds another of them is further down
            name = unvisited.pop()
            feeders = self.sensitivity.grounds(name, (0,) * self.links[name].ndim, self.label).capsules
            below = {other: weights for other, weights in below.items() if other not in feeders}
            unvisited = [other for other in unvisited if other in below]
        if not below:
            return None
        layer = max(below, key=lambda name: float(below[name].max()))
        return self._and_node(layer, _argmax(below[layer]))


def _argmax(values: Tensor) -> tuple[int, ...]:
    return tuple(int(index) for index in np.unravel_index(int(values.argmax()), values.shape))
