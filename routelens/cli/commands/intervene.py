from pathlib import Path
from typing import Any

import click

from routelens.cli.options import analysis_options
from routelens.cli.output import Output


@click.command("intervene")
@analysis_options
@click.option(
    "--kind",
    "kinds",
    multiple=True,
    help="uniform, matched, random, frozen, shuffled or hardened. May be repeated.",
    show_default="all",
)
@click.option("--layer", "layers", multiple=True, help="A routed layer. May be repeated.", show_default="all")
@click.option("--iters", type=click.IntRange(1), help="One iteration count.", show_default="the model's own")
def command(
    out: Path, as_json: bool, kinds: tuple[str, ...], layers: tuple[str, ...], iters: int | None, **inputs: Any
) -> None:
    """Does routing matter? Replace the links, and measure what changes."""
    from routelens import wording
    from routelens.analyses.interventions import NEED_REFERENCE, intervene_by_image, summarise_trial
    from routelens.cli.images import set_reference_aside
    from routelens.cli.subject import open_subject
    from routelens.plots.interventions import plot_interventions

    subject = open_subject(**inputs, must_run=True)
    output = Output.claimed(out, as_json)
    reference = set_reference_aside(subject, inputs) if not kinds or set(kinds) & set(NEED_REFERENCE) else None
    by_image = intervene_by_image(
        subject.model, subject.batches, reference, kinds=kinds, layers=layers, iters=iters, seed=inputs["seed"]
    )
    table = summarise_trial(by_image)
    by_image["image"] = subject.batches.rows[by_image.image]  # its place in the whole split
    output.table("interventions", table)
    output.table("interventions_flipped", by_image[by_image.after != by_image.before])
    output.figure("interventions", plot_interventions(table, subject.caption))
    printed = ["layer", "intervention", "accuracy", "change", "change_low", "change_high", "flipped", "score_change"]
    output.show(table if as_json else table[printed], subject.caption)
    output.say(wording.interventions(table))
    output.done()
