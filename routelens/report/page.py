"""The report: surveys in, one HTML page out."""

from __future__ import annotations

from base64 import b64encode
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import escape

from routelens import __version__, wording
from routelens.files import write_text
from routelens.plots.parse_tree import plot_mean_tree, plot_parse_trees
from routelens.plots.style import AnyFigure, png_bytes
from routelens.report.sections import SECTIONS

if TYPE_CHECKING:
    from routelens.report.survey import Survey

DPI = 200
PIXELS_PER_INCH = 125  # on the page
COLLAPSED = "This run collapsed: it is hardly better than guessing, so what follows says little about routing."


@dataclass
class Report:
    surveys: dict[str, Survey] = field(repr=False)  # by the model's name

    @cached_property
    def findings(self) -> dict[str, dict[str, str]]:
        """For each model, a sentence from each analysis."""
        return {name: _sentences(survey) for name, survey in self.surveys.items()}

    @cached_property
    def figures(self) -> dict[str, dict[str, AnyFigure]]:
        return {name: _figures(name, survey) for name, survey in self.surveys.items()}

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
        templates.filters |= {"cell": _cell, "picture": _picture}
        histograms = {name: _histograms(survey.tables) for name, survey in self.surveys.items()}
        counts = sorted({each["count"] for layers in histograms.values() for row in layers.values() for each in row})
        page = templates.get_template("report.html")
        return page.render(report=self, sections=SECTIONS, histograms=histograms, counts=counts, version=__version__)

    def save(self, path: str | Path) -> Path:
        return write_text(Path(path), self.html)

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles and script apart from the notebook's.
        look = 'title="Routing report" style="width: 100%; height: 40em; border: 0"'
        return f'<iframe {look} sandbox="allow-scripts" srcdoc="{escape(self.html)}"></iframe>'


def _sentences(survey: Survey) -> dict[str, str]:
    writers = {"findings": wording.faults, "evaluation": wording.accuracy}
    writers |= {key: section.sentence for key, section in SECTIONS.items()}
    tables = dict(survey.tables)
    if "entropy" in tables:  # P1's measure is of the model as it was trained
        tables["entropy"] = tables["entropy_own"]
    sentences = {"collapsed": COLLAPSED} if survey.collapsed else {}
    sentences |= {key: write(tables[key]) for key, write in writers.items() if key in tables}
    return sentences | ({"parse_tree": " ".join(map(wording.parse_tree, survey.trees))} if survey.trees else {})


def _figures(name: str, survey: Survey) -> dict[str, AnyFigure]:
    tables = survey.tables
    figures = {
        # The face test has images of its own, which the caption does not describe.
        key: section.plot(tables[key].assign(model=name), "" if key == "compositionality" else survey.caption)
        for key, section in SECTIONS.items()
        if key in tables
    }
    if survey.trees:
        figures["parse_tree"] = plot_parse_trees(survey.trees, tables["mean_tree"], survey.caption)
    elif "mean_tree" in tables:
        figures["parse_tree"] = plot_mean_tree(tables["mean_tree"], survey.caption)
    return figures


def _headline(tables: dict[str, pd.DataFrame]) -> dict[str, Any]:
    row: dict[str, Any] = {}
    if "evaluation" in tables:
        row |= tables["evaluation"].iloc[0][["accuracy", "accuracy_low", "accuracy_high"]].to_dict()
    if "findings" in tables:
        row["faults"] = len(tables["findings"])
    if "measures" in tables:
        layers = tables["measures"]
        row |= {"entropy": 1 - layers.t_score.mean(), "dyr": layers.dyr.mean(), "dead_rate": layers.dead_rate.mean()}
    if "interventions" in tables:
        uniform = tables["interventions"].query("intervention == 'uniform'").iloc[0]
        row |= {"uniform_change": uniform.change, "uniform_flipped": uniform.flipped}
    if "compositionality" in tables:
        row["face_fall"] = tables["compositionality"].query("measure == 'score' and control == 'intact'").fall.iloc[0]
    return row


def _histograms(tables: dict[str, pd.DataFrame]) -> dict[str, list[dict[str, Any]]]:
    """For each layer and iteration count, the heights of the bars from 0 to 1, and the numbers shown with them."""
    if "polarization" not in tables:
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


def _cell(value: object) -> str:
    if pd.isna(value):
        return "–"
    if isinstance(value, float):
        return f"{value:,.0f}" if value.is_integer() else f"{value:z.4f}"
    return str(value)


def _picture(figure: AnyFigure) -> dict[str, Any]:
    width, height = (round(PIXELS_PER_INCH * side / figure.dpi) for side in figure.bbox.size)
    return {"data": b64encode(png_bytes(figure, DPI)).decode(), "width": width, "height": height}
