"""From whatever a user gives as a model to its adapter, and from any adapter to a saved trace."""

from collections.abc import Mapping, Set
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import nn

from routelens.capture.adapter import BEFORE_ROUTING, LINKS, OUTPUTS, POSES, STEPS, VOTES, Adapter
from routelens.capture.captured import CapturedBatch
from routelens.capture.live import LiveModel
from routelens.capture.recording import Recording, StoredBatch, write_recording
from routelens.capture.replay import ReplayedModel
from routelens.capture.trace import LayerTrace, Trace
from routelens.capture.wrappers import require_module
from routelens.errors import InputError, NotApplicable
from routelens.iterations import Counts, counts_asked

Model = nn.Module | Trace | Adapter  # a built-in model, a user's own, a saved trace, or what `capture` yields


def adapter_for(model: Model, seed: int = 0, unused_keys: Set[str] = frozenset()) -> Adapter:
    if isinstance(model, Adapter):
        return model
    if isinstance(model, Recording):
        return ReplayedModel(model, model.index, str(model.path))
    if isinstance(model, Mapping) and all(isinstance(layer, LayerTrace) for layer in model.values()):
        if not model:
            raise InputError("the trace is empty: run the model inside the capture block first")
        return ReplayedModel([StoredBatch(None, None, None, dict(model))], {}, "the trace")
    return LiveModel(require_module(model), seed, unused_keys)


def record(
    model: nn.Module,
    batches: Any,
    path: str | Path,
    iters: Counts = None,
    *,
    iterations: Counts = None,
    keys: tuple[str, ...] = (),
    poses: bool = False,
    votes: bool = False,
    seed: int = 0,
    **about: Any,
) -> Recording:
    """Run a model over data, and save its links as a trace that the analyses take in place of the model.

    - `model`, `batches`, `iters`, `iterations`, `seed`: as for `analyze`.
    - `path`: the `.npz` file to write. It also gets the labels and the class scores.
    - `keys`: keys of dict batches that the model does not take, to be saved for a later `by=`.
    - `poses`, `votes`: also save each layer's outputs, or its votes.
    - `about`: plain values to store in the file's index.

    Returns the saved trace, as `load_trace` opens it.
    """
    adapter = adapter_for(model, seed, set(keys)).live()
    asked: list[int | None] = [*(counts_asked(iters, iterations) or [])] or [None]
    rows: list[int] = []
    index = {"model": adapter.name, "collapsed": adapter.collapsed, "rows": rows}

    def stored(run: CapturedBatch) -> StoredBatch:
        if adapter.no_links:
            raise NotApplicable(adapter.no_links)
        if run.iterations == asked[0]:
            rows.extend(run.examples.tolist())
            index.update(data=adapter.data_name(run), caption=adapter.caption(run, len(rows)), notes=adapter.notes)
            index.update(about)
        scores, labels, fields = None, run.labels, run.data.fields
        with suppress(NotApplicable):  # a model without class scores still has links
            scores = run.scores
        if run.data.labels is not None and (labels is None or not labels.equal(run.data.labels)):
            fields = fields | {"label": run.data.labels}  # the data's own numbers, which `by="label"` shows
        return StoredBatch(run.iterations, labels, scores, run.trace, fields)

    wanted = dict.fromkeys(
        asked, frozenset([LINKS, STEPS, OUTPUTS, BEFORE_ROUTING, *[POSES] * poses, *[VOTES] * votes])
    )
    write_recording(Path(path), map(stored, adapter.captured(batches, wanted)), index)
    return Recording(path)
