"""The report: each model's results in, one HTML page out."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import escape

from routelens import __version__
from routelens.analyses.result import Result
from routelens.analyses.runner import noting_failure
from routelens.analyses.scales import share_axes
from routelens.analyses.words import worded
from routelens.csv_files import FORMULA_STARTS, csv_bytes, write_csv
from routelens.drawing import TINTS, AnyFigure
from routelens.files import write_text
from routelens.report import tables
from routelens.report.answers import INTRODUCTIONS, OWN_RECOVERY, Answer
from routelens.report.packing import packed, svg_address

OWN_ENTROPY = "entropy_own"
# These analyses are drawn over all iteration counts, but their sentences are of the model's own count.
AT_OWN_COUNT = {"entropy": OWN_ENTROPY, "recovery": OWN_RECOVERY}
# The evidence for the three answers comes first.
FIRST = ("evaluate", "intervene", "check", "recovery", "experts", "agreement", "entropy", "polarization", "measures")
MOST_ROWS = 300  # of a table that the page shows; its download has them all
PIXELS_PER_INCH = 125  # of a figure on the page
COLLAPSED = "This run collapsed: it is hardly better than guessing, so what follows says little about routing."


@dataclass(repr=False)
class ModelReport:
    """What a report holds about one model."""

    results: dict[str, Result]  # by the name of their files
    answers: dict[str, Answer]  # by question
    explorer: dict[str, Any] | None  # what the page's script draws
    count: str  # the model's own iteration count, in words; blank if it has no routing, or only gates
    kind: str  # of its routed layers
    left_out: dict[str, str]  # each analysis that does not apply, and why
    notes: list[str]
    collapsed: bool

    def __repr__(self) -> str:
        return f"<ModelReport: {', '.join(self.results)}>"

    @property
    def caption(self) -> str:
        """The model and the data, in a line."""
        return next(iter(self.results.values())).caption

    @cached_property
    def tables(self) -> dict[str, pd.DataFrame]:
        """Every table, by the name of its CSV file."""
        return {key: x for name, each in self.results.items() for key, x in {name: each.table, **each.details}.items()}

    @property
    def remarks(self) -> list[str]:
        """The notes, and what was left out."""
        reasons = {
            why: [name for name in self.left_out if self.left_out[name] == why] for why in self.left_out.values()
        }
        return [*self.notes, *(f"Left out: {', '.join(names)} ({why})." for why, names in reasons.items())]

    def measured_at(self, key: str) -> str:
        """Says which iteration counts the result of that name is of."""
        result = self.results[key]
        counts = sorted(filter(None, result.steps))
        if len(counts) < 2 and (not counts or f"{counts[0]} iteration" in self.count):
            return f"Measured at the model's own {self.count}."
        swept = f"{counts[0]} to {counts[-1]}" if len(counts) > 1 else counts[0]
        return f"Measured at {swept} iterations. The model's own count is {self.count}."


@dataclass(repr=False)
class Report:
    """One page about one or more models, which needs no network. A notebook shows it, and `save` writes it.

    `surveys` holds each model's results by the model's name, as in `report.surveys["Network"].tables["entropy"]`.
    """

    surveys: dict[str, ModelReport]
    folders: tuple[str, ...] = ()  # where `write` puts each model's files, if not where it would

    def __post_init__(self) -> None:
        # Two checkpoints of one architecture describe themselves alike, so their tables and figures get their names.
        for name, model in self.surveys.items() if len(self.surveys) > 1 else ():
            for result in model.results.values():
                is_named = f"{result.caption};".startswith((f"{name},", f"{name};", f"{name}:"))
                result.describe(
                    name, result.data, result.caption if is_named else f"{name}: {result.caption}".removesuffix(": ")
                )

    def __repr__(self) -> str:
        return f"<Report on {', '.join(self.surveys)}>"

    @property
    def answers(self) -> dict[str, dict[str, str]]:
        """For each model, the sentence that answers each of the three opening questions."""
        return {name: {key: x.sentence for key, x in model.answers.items()} for name, model in self.surveys.items()}

    @cached_property
    def findings(self) -> dict[str, dict[str, str]]:
        """For each model, a sentence from each analysis."""
        return {name: _sentences(model) for name, model in self.surveys.items()}

    @property
    def figures(self) -> dict[str, dict[str, AnyFigure]]:
        """For each model, the matplotlib figure of each analysis. Several models share their axes."""
        return {name: {key: each["figure"] for key, each in drawn.items()} for name, drawn in self._pictures.items()}

    @cached_property
    def _pictures(self) -> dict[str, dict[str, dict[str, Any]]]:
        """By model and result. A figure that cannot be drawn is left out, and its section keeps the rest."""
        pictures: dict[str, dict[str, dict[str, Any]]] = {name: {} for name in self.surveys}
        for key in dict.fromkeys(key for model in self.surveys.values() for key in _shown(model)):
            figures, what = {}, f"the figure of {key}"
            for name, model in self.surveys.items():
                if key in model.results and model.results[key].has_figure:
                    with noting_failure(what, model.left_out):
                        figures[name] = model.results[key].plot()
            if len(figures) > 1:
                with noting_failure(f"the shared axes of {key}", self.surveys[next(iter(figures))].left_out):
                    share_axes(figures.values())
            for name, figure in figures.items():
                with noting_failure(what, self.surveys[name].left_out):
                    pictures[name][key] = _picture(figure)
        return pictures

    @cached_property
    def comparison(self) -> pd.DataFrame:
        """One row for each model, at its own iteration count."""
        return pd.DataFrame(
            {"model": name, "collapsed": model.collapsed, **tables.comparison_row(model.tables)}
            for name, model in self.surveys.items()
        )

    @cached_property
    def html(self) -> str:
        """The whole page."""
        templates = Environment(
            loader=PackageLoader("routelens.report"),
            autoescape=True,
            undefined=StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        templates.filters |= {"about": _about, "title_of": _title, "worded": worded, "for_its_kind": _for_its_kind}
        templates.filters |= {"files": _files, "csv": _csv}
        templates.filters |= {each.__name__: each for each in (tables.cell, tables.heading, tables.blocks)}
        templates.globals |= {"most_rows": MOST_ROWS, "introductions": INTRODUCTIONS, "turned": tables.turned}
        sections = {key: each for model in self.surveys.values() for key, each in _shown(model).items()}
        places = {name: place for place, name in enumerate(FIRST)}
        return templates.get_template("report.html").render(
            report=self,
            pictures=self._pictures,
            sections=dict(sorted(sections.items(), key=lambda each: places.get(each[1].analysis.name, len(places)))),
            settings={"colours": TINTS, "formulaStarts": FORMULA_STARTS},
            version=__version__,
        )

    def save(self, path: str | Path) -> Path:
        """Write the page to `path`, and return that."""
        return write_text(Path(path), self.html)

    def write(self, folder: Path) -> None:
        """Write the page to `folder`, with all tables and figures. Several models get a numbered folder each."""
        several = len(self.surveys) > 1
        places = self.folders or [f"model{number + 1}" if several else "" for number in range(len(self.surveys))]
        for place, (name, model) in zip(places, self.surveys.items(), strict=True):
            for key, result in model.results.items():
                result.write(folder / place, self.figures[name].get(key))
        if several:
            data = [next(iter(model.results.values())).data for model in self.surveys.values()]
            write_csv(self.comparison.assign(data=data), folder / "comparison.csv")
        self.save(folder / "report.html")

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles and script apart from the notebook's.
        look = 'title="Routing report" style="width: 100%; height: 40em; border: 0"'
        return f'<iframe {look} sandbox="allow-scripts allow-downloads" srcdoc="{escape(self.html)}"></iframe>'


def _shown(model: ModelReport) -> dict[str, Result]:
    """The results that have a section of their own."""
    return {key: each for key, each in model.results.items() if key not in AT_OWN_COUNT.values()}


def _sentences(model: ModelReport) -> dict[str, str]:
    sentences = {"collapsed": COLLAPSED} if model.collapsed else {}
    sentences |= {key: model.results.get(AT_OWN_COUNT.get(key, key), x).summary for key, x in _shown(model).items()}
    return {key: sentence for key, sentence in sentences.items() if sentence}


def _title(result: Result) -> str:
    title = _for_its_kind(result.analysis.title or result.analysis.name, result)
    return f"{title}, by {result.by}" if result.by else title


def _about(result: Result) -> str:
    """The analysis's docstring, unless it has other words for this model."""
    docstring = inspect.cleandoc(type(result.analysis).__doc__ or "")
    return _for_its_kind(getattr(result.analysis, "about", "") or docstring, result)


def _for_its_kind(text: str, result: Result) -> str:
    """Some analyses are described for capsules, and serve experts and slots too."""
    is_general = result.analysis.name in ("entropy", "measures", "polarization", "recovery")
    return worded(text, result.analysis.layer_kind) if is_general else text


def _picture(figure: AnyFigure) -> dict[str, Any]:
    width, height = (round(PIXELS_PER_INCH * side / figure.dpi) for side in figure.bbox.size)
    return {"figure": figure, "address": svg_address(figure), "width": width, "height": height}


def _csv(table: pd.DataFrame) -> str:
    return packed(csv_bytes(table))


def _files(result: Result) -> dict[str, str]:
    return {name: _csv(table) for name, table in result.saved_tables().items()}
