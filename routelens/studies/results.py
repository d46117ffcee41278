"""A folder of saved results, and the drawings that can be made again from it."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from routelens.csv_files import read_csv
from routelens.errors import InputError, first_line
from routelens.files import write_text
from routelens.studies.summary import ROW, differences, summarise

ABOUT, RUNS, FORMAT_VERSION = "about.json", "runs.csv", 1
STATUSES = {"done", "collapsed", "failed"}


@dataclass(frozen=True, repr=False)
class StudyResults:
    """What a study saved. A study that was not run has no `runs`, and one without a baseline no `differences`."""

    about: dict[str, Any]
    runs: pd.DataFrame | None
    summary: pd.DataFrame
    differences: pd.DataFrame | None

    def __repr__(self) -> str:
        return f"<StudyResults: {self.about['title']}; {0 if self.runs is None else len(self.runs)} measurements>"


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


def load_results(folder: str | Path) -> StudyResults:
    """Read the results that `reproduce` saved for one study.

    - `folder`: the study's folder, such as `figures/routing-cifar10-quick`.

    Returns an object with three DataFrames and a dict. `runs` has a row for each measurement, `summary` the mean and
    spread over the seeds, and `differences` each row minus the study's baseline. `about` has the title and caption.
    `runs` is None if the study was not run, and `differences` if it has no baseline.
    """
    about = read_about(folder := Path(folder))
    if "metrics" not in about:
        raise InputError(f"{folder} holds tables of one model, not the results of a study")
    runs = _read_runs(folder / RUNS, about) if (folder / RUNS).exists() else None
    compared = differences(runs, about) if runs is not None and about.get("baseline") else ()
    return StudyResults(about, runs, summarise(runs, about), compared if len(compared) else None)


def _read_runs(path: Path, about: dict[str, Any]) -> pd.DataFrame:
    """Read runs.csv and check its names, since a row that a spreadsheet changed would silently leave the means."""
    runs = read_csv(path, [*ROW, "status", "run"], numbers=["seed", *about["metrics"]])
    known = set(map(tuple, about["rows"]))
    for line in runs[[*ROW, "status"]].itertuples(index=False):
        if line[:-1] not in known or line.status not in STATUSES:
            raise InputError(f"{path} has the line {', '.join(line)}, which matches no row or status of this study")
    if runs.duplicated([*ROW, "seed"]).any():
        raise InputError(f"{path} has the same row and seed twice")
    return runs
