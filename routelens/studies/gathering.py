"""From finished runs to a study's folder of results."""

from pathlib import Path
from typing import Any

import pandas as pd

from routelens.csv_files import write_csv
from routelens.parts.manifest import read_swapped
from routelens.studies.metrics import find_metric
from routelens.studies.planning import Plan
from routelens.studies.redraw import draw
from routelens.studies.results import RUNS, write_about
from routelens.studies.study import bundled_folder
from routelens.studies.summary import ROW

OPTIONAL = ("summary", "differences", "polarization", "agreement_history", "training", "face_pair")


def save_study(plan: Plan, out: Path) -> Path:
    """Save and draw the plan's results in its own folder under `out`, and return that folder."""
    folder = out / plan.folder_name
    if not (plan.missing and (folder / RUNS).exists()):  # else keep what a machine with the data has measured
        _write_results(plan, folder)
    draw(folder)
    return folder


def _write_results(plan: Plan, folder: Path) -> None:
    """Write `runs.csv`, `about.json` and what the study's own figures are drawn from."""
    study = plan.study
    rows, results = [], []
    for cell, run, measurement in plan.rows:
        results.append(result := run.result(measurement))
        status = "failed" if not result else "collapsed" if result["collapsed"] else "done"
        sizes = {name: result.get(name) for name in ("train_images", "steps", "size", "test_images")}
        row: dict[str, Any] = dict(zip(ROW, (cell.model, cell.variant, cell.test_name), strict=True))
        row |= {"seed": run.settings.seed, "scale": plan.scale, "data": plan.data_name, "run": run.folder.name}
        rows.append(row | sizes | {"status": status} | {m: result.get("metrics", {}).get(m) for m in study.metrics})
    table = pd.DataFrame(rows)
    if rows:
        write_csv(table, folder / RUNS)
    for name in OPTIONAL:  # An old file that is not written again would get the new caption.
        for ending in ("csv", "npy", "png", "pdf"):
            (folder / f"{name}.{ending}").unlink(missing_ok=True)
    write_about(
        folder,
        title=study.title,
        caption=_caption(plan, table),
        metrics={name: find_metric(name).label for name in study.metrics},
        rows=list(dict.fromkeys((cell.model, cell.variant, cell.test_name) for cell in study.cells(plan.scale))),
        published=_published(plan),
        baseline=study.baseline,
    )
    _write_figure_data(plan, results, folder)


def _caption(plan: Plan, table: pd.DataFrame) -> str:
    if plan.missing:
        return f"Not run: {plan.study.data} was not available."
    done = table[table.status != "failed"]
    if done.empty:
        return f"{plan.scale.capitalize()} scale on {plan.data_name}: every run failed."

    def span(column: str) -> str:
        return " to ".join(dict.fromkeys(f"{end:,.0f}" for end in (done[column].min(), done[column].max())))

    split = " or ".join(sorted({"validation" if run.settings.validation else "test" for _, run, _ in plan.rows}))
    as_published = plan.data_name == plan.study.data and (done.train_images == plan.study.images).all()
    warning = "" if not plan.study.images or (plan.scale == "paper" and as_published) else " Not the published setting."
    examples, size = ("images", f" at {span('size')} px") if done["size"].notna().any() else ("scenes", "")
    return (
        f"{plan.scale.capitalize()} scale on {plan.data_name}: {span('train_images')} training {examples}{size}, "
        f"{span('steps')} steps, scored on {span('test_images')} {split} {examples}{_faces(plan)}.{warning}"
    )


def _faces(plan: Plan) -> str:
    measurement = plan.rows[0][2]
    if not measurement.swapped:
        return ""
    faces = read_swapped(measurement.swapped)
    return f" and {min(len(faces), measurement.test.get('limit', len(faces))):,} swapped faces"


def _published(plan: Plan) -> list[dict[str, Any]]:
    table = pd.read_csv(bundled_folder() / "published.csv", keep_default_na=False, dtype=str)
    return table[table.study == plan.study.published].drop(columns="study").to_dict("records")


def _write_figure_data(plan: Plan, results: list[dict[str, Any]], folder: Path) -> None:
    """Write the tables behind the study's figures. Except for training curves, they show each row's first seed."""
    shown: dict[str, dict[str, Any]] = {}
    for (cell, _, _), result in zip(plan.rows, results, strict=True):
        if result:
            shown.setdefault(cell.label, result)
    histograms = {name: pd.DataFrame(each["polarization"]) for name, each in shown.items() if "polarization" in each}
    if histograms:
        named = (
            table.assign(layer=name if table.layer.nunique() == 1 else f"{name} " + table.layer)
            for name, table in histograms.items()
        )
        write_csv(pd.concat(named), folder / "polarization.csv")
    histories = [result["history"] for result in shown.values() if "both" in result["history"][0]]
    if "agreement" in plan.study.figures and histories:
        write_csv(pd.DataFrame(histories[0]), folder / "agreement_history.csv")
    seeds = {
        (cell.label, run.settings.seed): pd.DataFrame(result["history"])
        for (cell, run, _), result in zip(plan.rows, results, strict=True)
        if result and "training" in plan.study.figures
    }
    if seeds:
        write_csv(pd.concat(seeds, names=["run", "seed"]).reset_index(["run", "seed"]), folder / "training.csv")
    if "face" in plan.study.figures and plan.rows and (swapped := plan.rows[0][2].swapped):
        from routelens.studies.faces import write_example

        write_example(swapped, folder / "face_pair.npy")
