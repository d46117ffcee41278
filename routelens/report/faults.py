"""`check` as one of the report's analyses, so that it sees the first batch of the same reading."""

import pandas as pd
import torch

from routelens.analyses.analysis import Analysis
from routelens.capture.adapter import LINKS, Adapter
from routelens.capture.captured import CapturedBatch
from routelens.checks import Findings, check
from routelens.errors import InputError, NotApplicable

CHECKED_IMAGES = 16
COLUMNS = ["kind", "layer", "source", "code", "message", "fix"]


class Faults(Analysis):
    """Is the routing code faulty?

    The model is run on its first 16 examples and checked for common mistakes in routing code, such as a softmax over
    the wrong axis, examples that affect each other, or links that never change. Passing does not prove the code right.
    """

    name = "check"
    title = "Checks for faults"
    file_name = "findings"
    needs = frozenset([LINKS])
    one_count = True

    def __init__(self) -> None:
        self.findings: Findings | None = None

    def start(self, model: Adapter, iterations: int | None) -> None:
        model.live()

    def update(self, batch: CapturedBatch) -> None:
        if self.findings is None:
            first = batch.whole.data
            try:
                self.findings = check(batch.model, first.take(torch.arange(min(CHECKED_IMAGES, len(first)))))
            except InputError as error:
                raise NotApplicable(str(error)) from error
            batch.model.notes += self.findings.notes

    @property
    def cut_short(self) -> bool:
        return self.findings is not None and any("was cut short" in note for note in self.findings.notes)

    def table(self) -> pd.DataFrame:
        return pd.DataFrame(
            [[getattr(each, name) for name in COLUMNS] for each in self.findings or ()], columns=COLUMNS
        )

    def summary(self, table: pd.DataFrame) -> str:
        if table.empty:
            return "The checks found no fault in the routing."
        named = ", ".join(dict.fromkeys(f"{row.kind} in layer '{row.layer}'" for row in table.itertuples()))
        return f"The checks found: {named}. Read the other results with that in mind."
