"""A folder of saved results, and the drawings that can be made again from it."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from routelens.csv_files import read_csv, write_csv
from routelens.errors import InputError, first_line
from routelens.files import write_text
from routelens.plots.agreement import plot_agreement, plot_agreement_history
from routelens.plots.compositionality import plot_compositionality
from routelens.plots.entropy import plot_entropy
from routelens.plots.polarization import plot_polarization
from routelens.plots.study import plot_face_pair, plot_study
from routelens.plots.style import AnyFigure, save_figure
from routelens.results.summary import ROW, differences, summarise
from routelens.results.tables import latex, markdown

ABOUT, RUNS, FORMAT_VERSION = "about.json", "runs.csv", 1
STATUSES = {"done", "collapsed", "failed"}
PLOTS: dict[str, Callable[[pd.DataFrame, str], AnyFigure]] = {
    "polarization": plot_polarization,
    "entropy": plot_entropy,
    "agreement": plot_agreement,
    "agreement_history": plot_agreement_history,
    "compositionality": plot_compositionality,
}


@dataclass(frozen=True)
class Results:
    """What a study saved. A study that was not run has no `runs`, and one without a baseline no `differences`."""

    about: dict[str, Any]
    runs: pd.DataFrame | None
    summary: pd.DataFrame
    differences: pd.DataFrame | None


def write_about(folder: Path, **about: Any) -> None:
    write_text(folder / ABOUT, json.dumps({"format_version": FORMAT_VERSION, **about}, indent=1, ensure_ascii=False))


def read_about(folder: Path) -> dict[str, Any]:
    if not (folder / ABOUT).is_file():
        raise InputError(f"{folder} has no {ABOUT}; give one of the folders that `routelens reproduce` writes")
    try:
        about = json.loads((folder / ABOUT).read_bytes())
    except ValueError as error:
        raise InputError(f"{folder / ABOUT} is damaged: {first_line(error)}") from error
    if not isinstance(about, dict) or about.get("format_version") != FORMAT_VERSION:
        raise InputError(f"{folder / ABOUT} is not of results format {FORMAT_VERSION}; a newer routelens may read it")
    return about


def load_results(folder: str | Path) -> Results:
    """A study's folder of results, such as figures/routing-cifar10-quick."""
    about = read_about(folder := Path(folder))
    if "metrics" not in about:
        raise InputError(f"{folder} holds tables of one model, not the results of a study")
    runs = _read_runs(folder / RUNS, about) if (folder / RUNS).exists() else None
    compared = differences(runs, about) if runs is not None and about.get("baseline") else ()
    return Results(about, runs, summarise(runs, about), compared if len(compared) else None)


def _read_runs(path: Path, about: dict[str, Any]) -> pd.DataFrame:
    """A spreadsheet may have changed it, and a line that no longer matched would drop out of the means unseen."""
    runs = read_csv(path, [*ROW, "status", "run"], numbers=["seed", *about["metrics"]])
    known = set(map(tuple, about["rows"]))
    for line in runs[[*ROW, "status"]].itertuples(index=False):
        if line[:-1] not in known or line.status not in STATUSES:
            raise InputError(f"{path} has the line {', '.join(line)}, which is of no row or status of this study")
    if runs.duplicated([*ROW, "seed"]).any():
        raise InputError(f"{path} has the same row and seed twice")
    return runs


def draw(folder: Path) -> list[Path]:
    """Make every table and figure that `folder` has results for."""
    about = read_about(folder)
    try:
        written = _draw_study(load_results(folder), folder) if "metrics" in about else []
        for name, plot in PLOTS.items():
            if (path := folder / f"{name}.csv").exists():
                table = read_csv(path, maybe_text=["layer", "model", "group"])
                one_run = " The first seed and test of each model." * ("metrics" in about)
                written += save_figure(plot(table, about["caption"] + one_run), folder / name)
        if (path := folder / "face_pair.npy").exists():
            written += save_figure(plot_face_pair(np.load(path), about["caption"]), folder / "face_pair")
    except InputError:
        raise
    except (LookupError, AttributeError, TypeError, ValueError, EOFError) as error:
        raise InputError(f"the results in {folder} are not as routelens wrote them ({error!r:.200})") from error
    return written


def _draw_study(results: Results, folder: Path) -> list[Path]:
    written = [
        write_text(folder / "table.md", markdown(results.summary, results.about, results.differences)),
        write_text(folder / "table.tex", latex(results.summary, results.about, results.differences)),
    ]
    if results.differences is not None:
        written.append(write_csv(results.differences, folder / "differences.csv"))
    if results.summary["mean"].notna().any():
        written += save_figure(plot_study(results), folder / "summary")
    return written
