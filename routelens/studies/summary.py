"""From a study's runs to each row's mean and spread, and its difference from a baseline."""

from typing import Any

import pandas as pd

from routelens.intervals import student_half_width

ROW = ["model", "variant", "test"]
COUNTS = ["seeds", "collapsed", "failed"]


def summarise(runs: pd.DataFrame | None, about: dict[str, Any]) -> pd.DataFrame:
    """One line for each row and metric. Collapsed runs count in the mean, as they would for any user of a method."""
    published = {(*(each[key] for key in ROW), each["metric"]): each for each in about["published"]}
    by_row = {} if runs is None else dict(list(runs.groupby(ROW)))
    lines = []
    for row in map(tuple, about["rows"]):
        seeds = by_row.get(row, pd.DataFrame(columns=["status", *about["metrics"]]))
        failed, collapsed = (seeds.status == "failed").sum(), (seeds.status == "collapsed").sum()
        counts = dict(zip(COUNTS, (len(seeds) - failed, collapsed, failed), strict=True))
        for metric in about["metrics"]:
            values, theirs = seeds[metric].astype(float), published.get((*row, metric), {})
            ours = {"metric": metric, "mean": values.mean(), "std": values.std()}
            cited = {"published": theirs.get("mean", ""), "published_std": theirs.get("std", "")}
            lines.append(dict(zip(ROW, row, strict=True)) | counts | ours | cited | {"note": theirs.get("note", "")})
    return pd.DataFrame(lines)


def differences(runs: pd.DataFrame, about: dict[str, Any]) -> pd.DataFrame:
    """Each row minus the matching row of the baseline, paired by seed. There is one line for each metric."""
    baseline = about["baseline"]
    place = next(place for place in range(len(ROW)) if any(row[place] == baseline for row in about["rows"]))
    by_row = dict(list(runs.set_index("seed").groupby(ROW, sort=False)))
    lines = []
    for row, seeds in by_row.items():
        other = (*row[:place], baseline, *row[place + 1 :])
        for metric in about["metrics"] if other != row and other in by_row else ():
            if len(paired := (seeds[metric] - by_row[other][metric]).dropna()):
                lines.append((*row, metric, len(paired), *mean_and_interval(paired)))
    return pd.DataFrame(lines, columns=[*ROW, "metric", "seeds", "difference", "low", "high"])


def mean_and_interval(by_seed: pd.Series) -> tuple[float, float, float]:
    """The mean, and Student's 95% interval for it. One seed gives no interval."""
    half_width = student_half_width(by_seed.sem(), len(by_seed))
    return by_seed.mean(), by_seed.mean() - half_width, by_seed.mean() + half_width
