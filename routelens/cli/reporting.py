"""The report as `report` and `demo` make it. Imports torch: load it late."""

import logging
import textwrap
from pathlib import Path
from typing import Any

from routelens.analyses.runner import FAILED
from routelens.cli.output import Output
from routelens.cli.subject import open_subject
from routelens.report.build import report_on
from routelens.report.page import ModelReport, Report
from routelens.report.tables import cell, turned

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
    if files:
        options["images"] = subject.chosen_images(files)
    if swapped:
        faces = {"face_class": face_class, "limit": inputs["limit"] or USUAL_LIMIT, "batch_size": inputs["batch_size"]}
        # --data names the images to score. It stands for the training folder only where that is not to be found.
        trained_on = getattr(subject.model, "info", {}).get("data_path")
        if inputs.get("data") and Path(inputs["data"]).is_dir() and not (trained_on and Path(trained_on).exists()):
            faces["data"] = inputs["data"]
        options |= {"swapped": swapped, "face_options": faces | {"size": subject.images.dataset.stored.shape[-1]}}
    return report_on(subject.model, subject.batches, subject.set_reference_aside(), **options)


def publish(report: Report, output: Output, brief: bool = False) -> None:
    """Write the page with its tables and figures, and print the answers. Unless `brief`, print all findings too."""
    with output.saving("report") as folder:
        report.write(folder)
    for name, model in report.surveys.items():
        for what, why in model.left_out.items() if brief or output.as_json else ():  # or else they are printed below
            if why.startswith(FAILED):
                logging.getLogger("routelens").error("The report on %s lacks %s, because %s", name, what, why)
        output.say(f"\n{name if brief else model.caption}")
        for question, answer in report.answers[name].items():
            output.say(f"  {question}\n{wrapped(answer, '    ', '    ')}")
        if not brief:
            at = f", at {model.count} unless they say otherwise" if model.count else ""
            output.say(f"  Further findings{at}:")
            further = [each for key, each in report.findings[name].items() if key != "findings"]
            for sentence in (*further, *model.remarks):
                output.say(wrapped(sentence, "  - ", "    "))
    if output.as_json:
        output.show(report.comparison)
    elif len(report.surveys) > 1 and not brief:
        output.say(f"\n{turned(report.comparison).set_index('').map(cell).to_string(index_names=False)}")
    output.say(f"\nWrote {len(output.written) - 1} files of tables and figures to {output.folder}")
    output.say(f"Wrote {output.folder / 'report.html'}")


def wrapped(text: str, first: str = "", others: str = "") -> str:
    return textwrap.fill(text, 100, initial_indent=first, subsequent_indent=others)
