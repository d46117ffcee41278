"""The report as `report` and `demo` make it: survey, write, print. Imports torch: load it late."""

import textwrap
from pathlib import Path
from typing import Any

from routelens.cli.images import chosen_images, set_reference_aside
from routelens.cli.output import Output
from routelens.cli.subject import open_subject
from routelens.report.page import Report
from routelens.report.survey import Survey, survey

USUAL_LIMIT = 1000


def survey_of(
    iters: list[int] | None = None,
    files: tuple[Path, ...] = (),
    swapped: Path | None = None,
    face_class: str | None = None,
    **inputs: Any,
) -> Survey:
    is_trace = Path(inputs["model"]).suffix == ".npz"
    inputs["limit"] = inputs.get("limit") or (None if is_trace else USUAL_LIMIT)
    subject = open_subject(**inputs)
    batches, reference = subject.batches, None if is_trace else set_reference_aside(subject, inputs)
    options: dict[str, Any] = {"iters": iters, "seed": inputs["seed"], "caption": subject.caption}
    if files or not (swapped or is_trace):
        options["images"] = chosen_images(subject, files)
    if swapped:
        faces = {"face_class": face_class, "limit": inputs["limit"], "batch_size": batches.batch_size}
        # --data names the images to score. It stands for the training folder only where that is not to be found.
        trained_on = getattr(subject.model, "info", {}).get("data_path")
        if inputs.get("data") and Path(inputs["data"]).is_dir() and not (trained_on and Path(trained_on).exists()):
            faces["data"] = inputs["data"]
        options |= {"swapped": swapped, "face_options": faces | {"size": batches.dataset.images.shape[-1]}}
    result = survey(subject.model, batches, reference, **options)
    for name, table in result.tables.items():
        if "image" in table:
            result.tables[name] = table.assign(image=batches.rows[table.image])  # its place in the whole split
    return result


def publish(report: Report, output: Output) -> None:
    """Write the page, with each model's tables and figures beside it, or in a numbered folder if there are several."""
    several = len(report.surveys) > 1
    for number, (name, surveyed) in enumerate(report.surveys.items(), 1):
        files = Output(output.folder / f"model{number}" if several else output.folder)
        for key, table in surveyed.tables.items():
            files.table(key, table)
        for key, figure in report.figures[name].items():
            files.figure(key, figure)
        if surveyed.trees:
            files.trees(surveyed.trees)
        output.say(surveyed.caption if surveyed.caption.startswith(name) else f"{name}: {surveyed.caption}")
        for sentence in report.findings[name].values():
            output.say(textwrap.fill(sentence, 110, initial_indent="- ", subsequent_indent="  "))
        for note in surveyed.notes:
            output.say(f"- {note}")
        for analysis, reason in surveyed.left_out.items():
            output.say(f"- Left out: {analysis} ({reason}).")
        output.say(f"Wrote {len(files.written)} tables and figures to {files.folder}\n")
    if several:
        output.table("comparison", report.comparison)
    if several or output.as_json:
        output.show(report.comparison)
    output.written.append(report.save(output.folder / "report.html"))
    output.done()
