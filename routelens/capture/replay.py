"""The adapter of a trace, which stands for both a model and its batches."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import torch

from routelens.capture.adapter import Adapter, Wanted
from routelens.capture.captured import CapturedBatch
from routelens.capture.recording import Recording, StoredBatch, cannot_run
from routelens.data.batch import Batch
from routelens.errors import InputError


class ReplayedModel(Adapter):
    def __init__(self, stored: Iterable[StoredBatch], index: dict[str, Any], source: str) -> None:
        super().__init__()
        self.stored, self.index, self.source = stored, index, source
        self.name = self.description = str(index.get("model", source))
        self.collapsed = bool(index.get("collapsed"))
        self.counts = stored.counts if isinstance(stored, Recording) else []
        self.own_count = max(self.counts, default=None)
        for note in index.get("notes", ()):
            self.note(str(note))

    def live(self) -> NoReturn:
        raise cannot_run(self.source)

    def default_counts(self, sweep: bool) -> list[int]:
        return self.counts or super().default_counts(sweep)

    def data_name(self, run: CapturedBatch) -> str:
        return str(self.index.get("data", f"the batches of {self.source}"))

    def caption(self, run: CapturedBatch, examples: int) -> str:
        return str(self.index.get("caption", self.source))

    def captured(self, batches: Any, wanted: Wanted) -> Iterator[CapturedBatch]:
        held = ", ".join(map(str, self.counts)) or "only the model's own"
        missing = [count for count in wanted if count and count not in self.counts]
        why = f"{self.source} was not captured at {min(missing, default=0)} iterations; its counts are {held}"
        if self.counts and missing:
            raise InputError(why)
        seen: Counter[int | None] = Counter()
        rows = self.index.get("rows")
        for each in self.stored.at(list(wanted)) if isinstance(self.stored, Recording) and self.counts else self.stored:
            size = len(next(iter(each.trace.values())).links[0])
            places = torch.arange(seen[each.iterations], seen[each.iterations] + size)
            seen[each.iterations] += size
            known = isinstance(rows, list) and len(rows) >= seen[each.iterations]
            examples = torch.tensor(rows[places[0] : places[-1] + 1]) if known else places  # type: ignore[index]
            batch = Batch(examples, None, each.labels, each.fields)
            run = CapturedBatch(self, batch, each.iterations, each.scores, each.trace)
            yield from [run] if self.counts else self.step_by_step(run, wanted, why)
