"""What `analyze` returns: each analysis's tables, figure and sentence."""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextlib import AbstractContextManager
from copy import copy, deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from routelens.analyses.analysis import Analysis
from routelens.analyses.figures import compare_in_words, draw, has_figure, headline
from routelens.csv_files import write_csv
from routelens.drawing import AnyFigure, save_figure
from routelens.errors import InputError
from routelens.files import write_text
from routelens.saving import Saving
from routelens.user_code import blaming_plugins


class Finished(Analysis):
    """The finished tables of one example. The sums behind them are dropped to save memory."""

    def __init__(self, analysis: Analysis) -> None:
        self._table, self._details = analysis.table(), analysis.details()

    def table(self) -> pd.DataFrame:
        return self._table

    def details(self) -> dict[str, pd.DataFrame]:
        return self._details

    def merge(self, other: Analysis) -> None:
        raise InputError("both results have an example of the same number; give each its own Batches(data, rows=...)")


class Result:
    """The result of one analysis of one model. `analyze` makes these.

    It has a `table`, further tables in `details`, and a `summary` in words. `plot()` draws it, and `save(folder)`
    writes it all to files.
    """

    def __init__(self, name: str, analysis: Analysis, by: str | None = None) -> None:
        self.name, self.analysis, self.by = name, analysis, by
        self.file_name = analysis.file_name if name == analysis.name else name
        self.parts: dict[tuple[Any, int | None], Analysis] = {}  # by group and iteration count
        self.steps: dict[int | None, dict[str, int]] = {}  # by count asked for: the iterations that each layer made
        self.model = self.data = self.caption = ""

    @classmethod
    def of(cls, analysis: Analysis, model: str, data: str) -> Result:
        """Wrap an `analysis` that gathered its data outside `analyze`, under those names of the `model` and `data`."""
        result = cls(analysis.name, analysis)
        result.parts[None, None] = analysis
        result.describe(model, data, "")
        return result

    def describe(self, model: str, data: str, caption: str) -> None:
        """Set the names of the `model` and `data` for saved tables, and the `caption` for figures."""
        self.model, self.data, self.caption = model, data, caption

    def __repr__(self) -> str:
        return f"<Result {self.name}{f' by {self.by}' if self.by else ''}: {len(self.table):,} rows; {self.caption}>"

    @cached_property
    def table(self) -> pd.DataFrame:
        """The main table, with all iteration counts and groups."""
        with self._blaming():
            return self._stacked({key: pd.DataFrame(part.table()) for key, part in self.parts.items()})

    @cached_property
    def details(self) -> dict[str, pd.DataFrame]:
        """Further tables, by the name of their file."""
        every = {key: part.details() for key, part in self.parts.items()}
        names = dict.fromkeys(name for tables in every.values() for name in tables)
        ending = self.name.removeprefix(self.analysis.file_name) if self.by and self.name != self.analysis.name else ""
        return {name + ending: self._stacked({key: x[name] for key, x in every.items() if name in x}) for name in names}

    @property
    def overview(self) -> pd.DataFrame:
        """The table as a command prints it and the report shows it."""
        table, shown = self.analysis.overview(self.table), self.analysis.columns
        return (
            table.filter([*filter(None, [self.by]), *self.analysis.keys, *shown]).drop_duplicates() if shown else table
        )

    @cached_property
    def summary(self) -> str:
        """What the table shows, in a few sentences."""
        with self._blaming():
            if self.by and not self.analysis.compares_groups:
                return compare_in_words(self.analysis, self.table, self.by)
            # Routing that lies in the model's own forward method is named "layer".
            return re.sub(r"\blayer ('layer'|layer(?![#\w]|\.\w))", "the layer", self._own_part.summary(self.table))

    @property
    def has_figure(self) -> bool:
        """Whether `save` draws a figure. A table of one row may have none."""
        return has_figure(self.analysis, self.table)

    def plot(self, caption: str | None = None, *, figure: AnyFigure | None = None) -> AnyFigure:
        """Draw the result, and return the matplotlib figure.

        - `caption`: the text to put on it. By default, it names the model and the data.
        - `figure`: a figure or subfigure to draw on, in place of a new one.
        """
        with self._blaming():
            table = self.table if self.by else self.analysis.drawn_table(self.table, self.details)
            return draw(self._own_part, table, self.caption if caption is None else caption, figure, self.by)

    def numbers(self) -> dict[str, float]:
        """Return the main numbers at the highest iteration count, as in `{"entropy/classes": 0.93}`."""
        table = self.analysis.overview(self.table)
        names = [name for name in table if name == self.by or pd.api.types.is_string_dtype(table[name])]
        if "iterations" in table and len(self.steps) > 1:
            table = table[table.iterations == table.groupby(names or (lambda _: 0)).iterations.transform("max")]
        means = table.groupby([table[name].astype(str) for name in names] or (lambda _: ""), sort=False)
        return {
            "/".join(filter(None, [column, *([key] if isinstance(key, str) else key)])): float(value)
            for column in headline(self.analysis, table, self.by)
            for key, value in means[column].mean().items()
        }

    def merge(self, other: Result) -> Result:
        """Return the result over the batches of both this result and `other`. Neither is changed."""
        if (type(self.analysis), self.by, self.steps.keys()) != (type(other.analysis), other.by, other.steps.keys()):
            raise InputError("only results of the same analysis, groups and iteration counts can be merged")
        merged = Result(self.name, self.analysis, self.by)
        merged.steps, merged.parts = self.steps, deepcopy(self.parts)
        for key, part in deepcopy(other.parts).items():
            if merged.parts.setdefault(key, part) is not part:
                merged.parts[key].merge(part)
        model, data = (
            " and ".join(dict.fromkeys(pair)) for pair in [(self.model, other.model), (self.data, other.data)]
        )
        merged.describe(model, data, f"{model}; {data}")
        return merged

    def save(self, folder: str | Path, *, model: str = "", data: str = "", overwrite: bool = False) -> list[Path]:
        """Write the tables as CSV and the figure as PNG and PDF, and return their paths.

        - `folder`: where to write.
        - `model`, `data`: the text of the columns of those names, in place of the names that were found.
        - `overwrite`: delete earlier results of the same name. By default, they move to the sub-folder `earlier`.
        """
        named = copy(self)
        named.describe(model or self.model, data or self.data, self.caption)
        with Saving(Path(folder), self.file_name, overwrite) as saving:
            named.write(saving.staging, self.plot() if self.has_figure else None)
        return saving.written

    def write(self, folder: Path, figure: AnyFigure | None = None) -> None:
        """Write the tables, and `figure` if it is given, straight into `folder`, replacing any old files."""
        for name, table in self.saved_tables().items():
            write_csv(table, folder / f"{name}.csv")
        for name, text in self._own_part.texts().items():
            write_text(folder / name, text)
        if figure:
            save_figure(figure, folder / self.file_name)

    def worked_out(self) -> Result:
        """Work out the tables and the summary now, so that an error in one shows at once. Returns this result."""
        _ = self.overview, self.details, self.summary, self.has_figure, self._own_part.texts()
        return self

    def _blaming(self) -> AbstractContextManager[None]:
        return blaming_plugins(f"the analysis {self.name} failed")

    def saved_tables(self) -> dict[str, pd.DataFrame]:
        """The tables by the name of their file, with the columns `model` and `data`."""
        source = {"model": self.model, "data": self.data}
        return {
            name: table.assign(**{column: words for column, words in source.items() if column not in table})
            for name, table in {self.file_name: self.table, **self.details}.items()
        }

    @property
    def _own_part(self) -> Analysis:
        """The instance that gathered the whole table, if one did. Its figure may show more than the table holds."""
        return next(iter(self.parts.values())) if len(self.parts) == 1 and not self.by else self.analysis

    def _stacked(self, tables: dict[tuple[Any, int | None], pd.DataFrame]) -> pd.DataFrame:
        keys = sorted(tables, key=lambda key: (isinstance(key[0], str), key[0] or 0, key[1] or 0))
        table = pd.concat([tables[key] for key in keys], ignore_index=True)
        rows = pd.DataFrame(
            [key for key in keys for _ in range(len(tables[key]))], columns=["group", "count"], dtype=object
        )
        if "iterations" not in table and not self.analysis.one_count:
            layers = table.layer if "layer" in table else [None] * len(table)
            steps = [self._steps_made(count, layer) for count, layer in zip(rows["count"], layers, strict=True)]
            table.insert(table.columns.get_loc("layer") + 1 if "layer" in table else 0, "iterations", steps)
        if self.by and self.by not in table:
            table.insert(0, self.by, rows.group.infer_objects())
        if "layer" in table and len(self.steps) > 1:
            # A layer that does not follow the count is given once, from the longest run in which it made those steps.
            longest = rows["count"].astype(float).groupby([table.layer, table.iterations]).transform("max")
            table = table[longest == rows["count"]].reset_index(drop=True)
        return table

    def _steps_made(self, count: int | None, layer: Any) -> int | None:
        steps = self.steps[count]
        return steps.get(layer) or count or max(steps.values(), default=None)


class Results(dict[str, Result]):
    """What `analyze` returns: a dict that has the `Result` of each analysis under its name.

    - `left_out`: a dict of the analyses that did not apply, each with the reason.
    - `notes`: a list of caveats to read with the results.
    """

    def __init__(self, results: dict[str, Result], left_out: dict[str, str], notes: Iterable[str]) -> None:
        super().__init__(results)
        self.left_out, self.notes = left_out, list(notes)

    def __repr__(self) -> str:
        return f"<Results: {', '.join(self)}>"

    def merge(self, other: Results) -> Results:
        """Return the results over the batches of both these results and `other`. Neither is changed."""
        if self.keys() != other.keys():
            raise InputError("only results of the same analyses can be merged")
        merged = {name: result.merge(other[name]) for name, result in self.items()}
        return Results(merged, self.left_out | other.left_out, dict.fromkeys([*self.notes, *other.notes]))

    def save(self, folder: str | Path, **options: Any) -> list[Path]:
        """Save every result in `folder`, and return the paths. The `options` are those of `Result.save`."""
        return [path for result in self.values() for path in result.save(folder, **options)]
