"""The three basic analyses as commands run them: measure, write, print. Imports torch: load it late."""

import logging

import pandas as pd

from routelens import wording
from routelens.analyses.agreement import agreement_by_image, summarise_answers
from routelens.analyses.batching import labelled
from routelens.analyses.entropy import entropy
from routelens.analyses.passes import Counts, can_set_iterations
from routelens.analyses.polarization import polarization
from routelens.capture import Recording
from routelens.capture.hooks import is_foreign
from routelens.cli.output import Output
from routelens.cli.subject import Subject
from routelens.models.parts import LinearReadout
from routelens.plots.agreement import plot_agreement
from routelens.plots.entropy import plot_entropy
from routelens.plots.polarization import plot_polarization, polarization_summary

log = logging.getLogger("routelens")


def usual_sweep(subject: Subject) -> Counts:
    """1..10 iterations, or where the count cannot be set, those that the model or the trace has."""
    if isinstance(subject.model, Recording):
        return None
    images, _ = next(labelled(subject.model, subject.batches))
    if not is_foreign(subject.model) or can_set_iterations(subject.model, images):
        return "1..10"
    log.info("The iteration count could not be set, so the model runs as it is; if it has one, give --iters-attr")
    return None


def run_polarization(subject: Subject, iters: Counts, output: Output) -> None:
    table = polarization(subject.model, subject.batches, iters)
    output.table("polarization", table)
    output.figure("polarization", plot_polarization(table, subject.caption))
    _conclude(output, subject, polarization_summary(table), wording.polarization(table))


def run_entropy(subject: Subject, iters: Counts, output: Output) -> None:
    table = entropy(subject.model, subject.batches, iters)
    output.table("entropy", table)
    output.figure("entropy", plot_entropy(table, subject.caption))
    _conclude(output, subject, table, wording.entropy(table))


def run_agreement(subject: Subject, iters: Counts, output: Output) -> None:
    by_image = agreement_by_image(subject.model, subject.batches, iters)
    table = summarise_answers(by_image)
    by_image["image"] = subject.batches.rows[by_image.image]  # its place in the whole split
    output.table("agreement", table)
    output.table("agreement_changed", by_image[by_image.routed != by_image.initial])
    caption, sentence = subject.caption, wording.agreement(table)
    if isinstance(getattr(subject.model, "readout", None), LinearReadout):
        caption += "; its classes are not read from lengths"
        sentence += " These go by the class capsules' lengths, which this model's linear read-out does not use."
    output.figure("agreement", plot_agreement(table, caption))
    _conclude(output, subject, table, sentence)


def _conclude(output: Output, subject: Subject, summary: pd.DataFrame, sentence: str) -> None:
    output.show(summary, subject.caption)
    output.say(sentence)
    output.done()
