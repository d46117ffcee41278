"""From a searched pass to the trace of its layers."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import torch

from routelens.capture.discover.advice import unreadable
from routelens.capture.discover.gates import Gate
from routelens.capture.discover.graph import Unreadable
from routelens.capture.discover.recorder import OpRecorder
from routelens.capture.discover.search import LayerSearch
from routelens.capture.trace import LayerTrace
from routelens.errors import InputError


def read_layers(search: LayerSearch, recorder: OpRecorder, vote_sums: bool) -> Iterator[tuple[str, int, LayerTrace]]:
    """Each layer's name, the node at which it began, and its trace."""
    for each in search.found:
        try:
            if isinstance(each, Gate):
                yield each.name, each.start, each.read(recorder.values)
            else:
                yield each.name, each.start, each.read(recorder.values, recorder.first_links, vote_sums)
        except Unreadable as reason:
            links = each.start if isinstance(each, Gate) else each.steps[-1].node
            raise InputError(unreadable(search.graph, links, reason)) from None


def continued(earlier: LayerTrace | None, later: LayerTrace) -> LayerTrace:
    """Join a gate's `later` trace to its `earlier` one along the tokens, as when text is generated."""
    if earlier is None or later.kind != "experts" or earlier.links[0].shape[::2] != later.links[0].shape[::2]:
        return later
    scores = [each.probabilities for each in (earlier, later) if each.probabilities is not None]
    links = torch.cat([earlier.links[0], later.links[0]], 1)
    return replace(later, links=[links], probabilities=torch.cat(scores, 1) if len(scores) == 2 else None)
