"""The links of a few examples at every iteration count, and the links that are usual for their classes."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from routelens.analyses.agreement import winners
from routelens.analyses.analysis import Analysis
from routelens.analyses.parse.scene import likeliest_parents
from routelens.capture.adapter import LINKS, OUTPUTS
from routelens.capture.captured import CapturedBatch
from routelens.capture.trace import LayerTrace
from routelens.data.batches import Batches
from routelens.errors import InputError, NotApplicable
from routelens.report.explorer import inputs
from routelens.report.explorer.grids import Grid, find_grids
from routelens.report.packing import packed
from routelens.routing.maths import shares

MOST_EXAMPLES, MOST_OF_A_CLASS = 10, 4
MOST_BYTES = 2_000_000  # that the examples may take on the page
STRONGEST = {"experts": 8, "capsules": 2, "slots": 2}  # how many of each child's links the page holds
UNKNOWN = 2**16 - 1  # in place of a link, which is otherwise given in thousandths
UNDECIDED = 2**14  # added to the strongest link of a child that prefers no parent


@dataclass
class Example:
    title: str
    label: str  # its class, or blank where there are no classes
    rank: int  # among the examples of its class; -1 for an image that is not from the data
    shown: dict[str, Any]  # its picture or tokens, and the model's answer
    layers: dict[str, dict[str, Any]] = field(default_factory=dict)  # where the children are drawn
    keys: dict[str, Tensor] = field(default_factory=dict)
    links: dict[str, dict[int, Tensor]] = field(default_factory=dict)  # by layer and count, [child, parent]


class UsualLinks:
    """The sum of the links of the children with each of some keys."""

    def __init__(self, keys: Tensor, parents: int) -> None:
        self.keys = keys.unique()
        self.sums, self.seen = torch.zeros(len(self.keys), parents), torch.zeros(len(self.keys), 1)

    def add(self, keys: Tensor, links: Tensor, times: int = 1) -> None:
        rows = torch.searchsorted(self.keys, keys.contiguous()).clamp_max(len(self.keys) - 1)
        known = self.keys[rows] == keys
        self.sums.index_add_(0, rows[known], links[known], alpha=times)
        self.seen += times * torch.bincount(rows[known], minlength=len(self.keys)).unsqueeze(1)

    def of_others(self, keys: Tensor, own: Tensor | None) -> Tensor:
        """The mean links for `keys`, without an example's `own`. NaN where no other example has the key."""
        others = deepcopy(self)
        if own is not None:
            others.add(keys, own, -1)
        means = others.sums / others.seen.where(others.seen > 0, torch.nan)
        return means[torch.searchsorted(self.keys, keys.contiguous())]


class Explorer(Analysis):
    """A single instance takes the runs at all `counts`, and the model's own run, which is asked for as `own`.

    The first examples of the first classes are kept. A class is followed from its first example on, so one reading
    of the data is enough, and the memory does not grow with the number of classes.
    """

    name = "explorer"
    needs = frozenset([LINKS])

    def __init__(
        self,
        counts: list[int],
        own: int | None,
        images: Mapping[str, Tensor | Batches] | None = None,
        label: int | str | None = None,
        tokenizer: Any = None,
    ) -> None:
        """`images` are shown first, beside what is usual for the class `label`, or else for their predicted class."""
        self.counts, self.own, self.images, self.label, self.tokenizer = counts, own, images or {}, label, tokenizer
        self.examples: dict[int | str, Example] = {}  # by number in the data, or by title
        self.members: dict[str, set[int]] = {}  # the examples of each class that is followed
        self.usual: dict[tuple[str, str, int], UsualLinks] = {}  # by class, layer and count
        self.layers: dict[str, dict[str, Any]] = {}
        self.grids: dict[str, Grid] = {}
        self.own_steps: set[int] = set()
        self.noun = ""
        self.latest: tuple[int | None, int] | None = None  # the count and first example of the last batch

    def blank(self) -> Self:
        return self

    def update(self, batch: CapturedBatch) -> None:
        # A padded batch arrives in parts, by rising length. It is taken whole, so that long passages are the examples.
        if (key := (batch.iterations, int(batch.whole.examples[0]))) != self.latest:
            self.latest = key
            for part in reversed(list(batch.whole.parts())):
                self._take(part)

    def _take(self, batch: CapturedBatch) -> None:
        if not self.noun:
            self._begin(batch)
        labels, numbers = inputs.classes_of(batch), batch.examples.tolist()
        rows = {label: [row for row, each in enumerate(labels) if each == label] for label in dict.fromkeys(labels)}
        for label, own_rows in rows.items():
            is_wanted = len(self.members) < MOST_EXAMPLES or any(x.label == label for x in self.examples.values())
            for rank, row in enumerate(own_rows[:MOST_OF_A_CLASS] if is_wanted and label not in self.members else ()):
                shown = inputs.input_of(batch, row, self.tokenizer)
                self.examples[numbers[row]] = Example(f"{self.noun} {numbers[row]}", label, rank, shown)
            if is_wanted:
                self.members.setdefault(label, set()).update(numbers[row] for row in own_rows)
        self._record(batch, {row: self.examples[x] for row, x in enumerate(numbers) if x in self.examples}, rows)

    def _begin(self, first: CapturedBatch) -> None:
        self.noun = inputs.noun_for(first)
        if first.data.images is not None and any(layer.places is None for layer in first.trace.values()):
            with suppress(InputError):  # a saved trace cannot be run, and a model may refuse noise
                grids = find_grids(first.model.live(), first.data)
                self.grids = {name: grid.thinned(inputs.MOST_CHILDREN) for name, grid in grids.items()}
        wanted = {count: {LINKS, OUTPUTS} for count in [*self.counts, self.own]}
        for title, image in self.images.items():
            if not isinstance(image, Batches):  # two copies, since many a model squeezes away a batch of one
                image = torch.as_tensor(image).reshape(1, *image.shape[-len(first.data.shapes[0]) :])[[0, 0]]
            for run in first.model.live().captured(image, wanted):
                if title not in self.examples:
                    self.examples[title] = Example(title, "", -1, inputs.input_of(run, 0, self.tokenizer))
                self._record(run, {0: self.examples[title]}, {})
            if first.data.labels is not None and (answer := self.examples[title].shown.get("answer")):
                named = inputs.score_names(run)[self.label] if isinstance(self.label, int) else self.label
                self.examples[title].label = named or answer

    def _record(self, batch: CapturedBatch, chosen: dict[int, Example], rows: dict[str, list[int]]) -> None:
        """Keep the links of the `chosen` rows, and add those of the `rows` of each class to what is usual for it."""
        for name, layer in batch.trace.items():
            numbered = {"kind": layer.kind, "parents": list(map(str, range(layer.links[-1].shape[-1])))}
            self.layers.setdefault(name, numbered)
        steps = {layer.iterations for layer in batch.trace.values()}
        if batch.iterations == self.own:
            self.own_steps = steps
            self._note_answers(batch, chosen)
        if batch.iterations is None and max(steps) in self.counts:
            return  # the sweep has that count already
        count = batch.iterations or max(steps)
        for name, layer in batch.trace.items():
            children = inputs.children_of(batch, name, self.grids.get(name))
            links = _scaled(layer, children.numbers)
            for row, example in chosen.items():
                if name not in example.layers:
                    example.layers[name], example.keys[name] = children.drawn(batch, name, row), children.keys[row]
                example.links.setdefault(name, {})[count] = links[row].clone()
            for label, own_rows in rows.items():
                if (key := (label, name, count)) not in self.usual:
                    keys = [x.keys[name] for x in self.examples.values() if x.label == label and name in x.keys]
                    self.usual |= {key: UsualLinks(torch.cat(keys), links.shape[-1])} if keys else {}
                if key in self.usual:
                    self.usual[key].add(children.keys[own_rows].flatten(), links[own_rows].flatten(0, 1))

    def _note_answers(self, batch: CapturedBatch, chosen: dict[int, Example]) -> None:
        with suppress(NotApplicable):  # not every model has class scores
            said = inputs.answers_of(batch)
            for row, example in chosen.items():
                example.shown["answer"] = said[row]
            for name, names in inputs.parent_names(batch).items() if len(batch) > 2 else ():
                self.layers[name]["parents"] = names

    def page_data(self) -> dict[str, Any]:
        """Plain values for the page's script, with as many examples as fit. One of each class comes first."""
        counts = sorted({count for x in self.examples.values() for links in x.links.values() for count in links})
        examples, room = list[dict[str, Any]](), MOST_BYTES
        ranked = sorted(self.examples.values(), key=lambda x: (x.rank, x.rank >= 0 and len(self.members[x.label]) < 2))
        for example in ranked[: MOST_EXAMPLES + len(self.images)]:
            others = len(self.members.get(example.label, ())) - (example.rank >= 0)
            views = [
                example.layers[name] | self._links(example, name, counts) if name in example.layers else None
                for name in self.layers
            ]
            about = {"title": example.title, "label": example.label, "others": others, "inData": example.rank >= 0}
            room -= len(json.dumps(whole := about | example.shown | {"layers": views}))
            if room < 0 and example.rank >= 0 and len(examples) >= 2:
                break
            examples.append(whole)
        looping = self.own_steps - {1} or {1}  # a gate has one step, whatever the count
        own = max(looping) if len(looping) == 1 else None
        layers = [{"name": name, **layer} for name, layer in self.layers.items()]
        return {"noun": self.noun, "counts": counts, "own": own, "layers": layers, "examples": examples}

    def _links(self, example: Example, name: str, counts: list[int]) -> dict[str, Any]:
        """The strongest links, and at each count the mean share that goes to no parent.

        The links are 16-bit numbers [parents or links, own or usual, count, child, rank].
        """
        own, usual, kind = example.links[name], [], self.layers[name]["kind"]
        held = [max((each for each in own if each <= count), default=min(own)) for count in counts]
        for count in held:
            sums, links = self.usual.get((example.label, name, count)), own[count]
            mine = links if example.rank >= 0 else None
            usual.append(sums.of_others(example.keys[name], mine) if sums else links * torch.nan)
        both = torch.stack([torch.stack([own[count] for count in held]), torch.stack(usual)])
        values, parents = both.sort(dim=-1, descending=True, stable=True)
        values, rows = (1000 * values).round().clamp_min(0), both.flatten(0, -2)
        # Rounding makes false ties, so preferences are settled here, by the rules of the parse trees.
        chosen = likeliest_parents(rows.numpy()) if (self.noun, kind) == ("scene", "capsules") else winners(rows)
        values[..., 0] += UNDECIDED * torch.from_numpy(chosen < 0).view(both.shape[:-1])
        kept = torch.stack([parents, values.nan_to_num(UNKNOWN).long()])[..., : STRONGEST[kind]].numpy().astype("<u2")
        unlinked = [round(1 - each, 3) for each in both[0].sum(-1).mean(-1).tolist()]
        return {"kept": kept.shape[-1], "links": packed(kept.tobytes()), "unlinked": unlinked}


def _scaled(layer: LayerTrace, children: np.ndarray) -> Tensor:
    """[batch, child, parent]. A child's links may fall short of 1, as for no parent, but they never exceed it."""
    links = layer.links[-1].flatten(1, -2)[:, children].cpu().float().clamp_min(0)
    return shares(links) if layer.kind == "slots" else links / links.sum(-1, keepdim=True).clamp_min(1)
