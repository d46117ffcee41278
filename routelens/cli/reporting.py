"""The report as `report` and `demo` make it. Imports torch: load it late."""

import textwrap
from pathlib import Path
from typing import Any

from routelens.cli.output import Output
from routelens.cli.subject import open_subject
from routelens.report.build import report_on
from routelens.report.page import ModelReport, Report

USUAL_LIMIT = 1000


def open_report(
    iters: list[int] | None = None,
    by: str | None = None,
    files: tuple[Path, ...] = (),
    swapped: Path | None = None,
    face_class: str | None = None,
    **inputs: Any,
) -> ModelReport:
    subject = open_subject(**inputs, usual_limit=USUAL_LIMIT)
    options: dict[str, Any] = {
        "iters": iters,
        "by": by or ("file" if subject.has_file_groups else None),
        "seed": inputs["seed"],
    }
    if files or (subject.batches and not swapped and not subject.texts):
        options["images"] = subject.chosen_images(files)
    if swapped:
        faces = {"face_class": face_class, "limit": inputs["limit"] or USUAL_LIMIT, "batch_size": inputs["batch_size"]}
        # --data names the images to score. It stands for the training folder only where that is not to be found.
        trained_on = getattr(subject.model, "info", {}).get("data_path")
        if inputs.get("data") and Path(inputs["data"]).is_dir() and not (trained_on and Path(trained_on).exists()):
            faces["data"] = inputs["data"]
        options |= {"swapped": swapped, "face_options": faces | {"size": subject.images.dataset.stored.shape[-1]}}
    return report_on(subject.model, subject.batches, subject.set_reference_aside(), **options)


def publish(report: Report, output: Output) -> None:
    """Write the page with its tables and figures, and print its findings."""
    with output.saving("report") as folder:
        report.write(folder)
    for name, model in report.surveys.items():
        output.say(model.caption if model.caption.startswith(name) else f"{name}: {model.caption}")
        for sentence in (*report.findings[name].values(), *model.remarks):
            output.say(textwrap.fill(sentence, 110, initial_indent="- ", subsequent_indent="  "))
        output.say(" ")
    if len(report.surveys) > 1 or output.as_json:
        output.show(report.comparison)
    output.say(f"Wrote {len(output.written) - 1} tables and figures to {output.folder}")
    output.say(f"Wrote {output.folder / 'report.html'}")
