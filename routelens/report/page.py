"""The report: each model's results in, one HTML page out."""

from __future__ import annotations

import inspect
from base64 import b64encode
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import escape

from routelens import __version__
from routelens.analyses.analysis import Analysis
from routelens.analyses.result import Result
from routelens.analyses.words import worded
from routelens.csv_files import write_csv
from routelens.drawing import AnyFigure, png_bytes
from routelens.files import write_text
from routelens.report.tokens import expert_colour

OWN_ENTROPY = "entropy_own"
MOST_ROWS = 300  # of a table on the page
DPI = 200
PIXELS_PER_INCH = 125  # on the page
COLLAPSED = "This run collapsed: it is hardly better than guessing, so what follows says little about routing."


@dataclass(repr=False)
class ModelReport:
    results: dict[str, Result]  # by the name of their files
    left_out: dict[str, str]  # each analysis that does not apply, and why
    notes: list[str]
    collapsed: bool

    def __repr__(self) -> str:
        return f"<ModelReport: {', '.join(self.results)}>"

    @property
    def caption(self) -> str:
        return next(iter(self.results.values())).caption

    @cached_property
    def tables(self) -> dict[str, pd.DataFrame]:
        """By the name of their CSV file."""
        return {key: x for name, each in self.results.items() for key, x in {name: each.table, **each.details}.items()}

    @property
    def remarks(self) -> list[str]:
        """The notes, and what was left out."""
        reasons = {
            why: [name for name in self.left_out if self.left_out[name] == why] for why in self.left_out.values()
        }
        return [*self.notes, *(f"Left out: {', '.join(names)} ({why})." for why, names in reasons.items())]


@dataclass(repr=False)
class Report:
    """One offline page. A notebook shows it, and `save` writes it."""

    surveys: dict[str, ModelReport]  # by the model's name
    folders: tuple[str, ...] = ()  # where `write` puts each model's files, if not where it would

    def __repr__(self) -> str:
        return f"<Report on {', '.join(self.surveys)}>"

    @cached_property
    def findings(self) -> dict[str, dict[str, str]]:
        """For each model, a sentence from each analysis."""
        return {name: _sentences(model) for name, model in self.surveys.items()}

    @cached_property
    def figures(self) -> dict[str, dict[str, AnyFigure]]:
        return {
            name: {key: each.plot() for key, each in model.results.items() if each.has_figure and key != OWN_ENTROPY}
            for name, model in self.surveys.items()
        }

    @cached_property
    def comparison(self) -> pd.DataFrame:
        """One row for each model, at its own iteration count."""
        return pd.DataFrame(
            {"model": name, "collapsed": survey.collapsed, **_headline(survey.tables)}
            for name, survey in self.surveys.items()
        )

    @cached_property
    def html(self) -> str:
        templates = Environment(
            loader=PackageLoader("routelens.report"),
            autoescape=True,
            undefined=StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        templates.filters |= {
            "cell": _cell,
            "picture": _picture,
            "about": _about,
            "expert_colour": expert_colour,
            "worded": worded,
        }
        histograms = {name: _histograms(survey.tables) for name, survey in self.surveys.items()}
        counts = sorted({each["count"] for layers in histograms.values() for row in layers.values() for each in row})
        sections = {key: each for model in self.surveys.values() for key, each in model.results.items()}
        sections = {key: each for key, each in sections.items() if key not in ("findings", "evaluation", OWN_ENTROPY)}
        page = templates.get_template("report.html")
        return page.render(
            report=self,
            sections=sections,
            histograms=histograms,
            counts=counts,
            most_rows=MOST_ROWS,
            version=__version__,
        )

    def save(self, path: str | Path) -> Path:
        """Write the page alone."""
        return write_text(Path(path), self.html)

    def write(self, folder: Path) -> None:
        """The page, with each model's tables and figures beside it, or in a numbered folder if there are several."""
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
        return f'<iframe {look} sandbox="allow-scripts" srcdoc="{escape(self.html)}"></iframe>'


def _sentences(model: ModelReport) -> dict[str, str]:
    sentences = {"collapsed": COLLAPSED} if model.collapsed else {}
    sentences |= {key: result.summary for key, result in model.results.items()}
    if OWN_ENTROPY in sentences:  # the measure is of the model as it was trained, and not at the sweep's last count
        sentences["entropy"] = sentences.pop(OWN_ENTROPY)
    return {key: sentence for key, sentence in sentences.items() if sentence}


def _headline(tables: dict[str, pd.DataFrame]) -> dict[str, Any]:
    row: dict[str, Any] = {}
    if "evaluation" in tables:
        row |= tables["evaluation"].iloc[0][["accuracy", "accuracy_low", "accuracy_high"]].to_dict()
    if "findings" in tables:
        row["faults"] = len(tables["findings"])
    if "measures" in tables:
        layers = tables["measures"]
        row |= {"entropy": 1 - layers.t_score.mean(), "dyr": layers.dyr.mean(), "dead_rate": layers.dead_rate.mean()}
    if "experts" in tables:
        row |= tables["experts"].drop_duplicates("layer")[["imbalance", "dropped"]].mean().to_dict()
    if "interventions" in tables:
        for kind in ("uniform", "random") if "experts" in tables else ("uniform",):
            runs = tables["interventions"].query("intervention == @kind").filter(["change", "loss_change", "flipped"])
            row |= runs.head(1).mean().add_prefix(f"{kind}_").to_dict()
    if "compositionality" in tables:
        row["face_fall"] = tables["compositionality"].query("measure == 'score' and control == 'intact'").fall.iloc[0]
    return row


def _histograms(tables: dict[str, pd.DataFrame]) -> dict[str, list[dict[str, Any]]]:
    """For each layer and iteration count, the heights of the bars from 0 to 1, and the numbers shown with them."""
    if not {"polarization", "entropy"} <= tables.keys():
        return {}
    table = tables["polarization"].merge(tables["entropy"], on=["layer", "iterations"])
    return {
        layer: [
            {"count": count, "heights": _heights(bins["count"]), "row": bins.iloc[0]}
            for count, bins in rows.groupby("iterations")
        ]
        for layer, rows in table.groupby("layer", sort=False)
    }


def _heights(counts: pd.Series) -> list[float]:
    """Shares of the links on a logarithmic scale from 0.001% to 100%. A bin that holds any link stays visible."""
    heights = 1 + np.log10(counts.clip(lower=1) / counts.sum()) / 5
    return heights.clip(lower=0.015).where(counts > 0, 0).tolist()


def _about(analysis: Analysis) -> str:
    """Unless it says otherwise, its docstring less the first line, which the heading stands for."""
    return getattr(analysis, "about", "") or inspect.cleandoc(type(analysis).__doc__ or "").split("\n\n", 1)[-1]


def _cell(value: object) -> str:
    if pd.isna(value):
        return "–"
    if isinstance(value, float):
        return f"{value:,.0f}" if value.is_integer() else f"{value:z.4f}"
    return str(value)


def _picture(figure: AnyFigure) -> dict[str, Any]:
    width, height = (round(PIXELS_PER_INCH * side / figure.dpi) for side in figure.bbox.size)
    return {"data": b64encode(png_bytes(figure, DPI)).decode(), "width": width, "height": height}
