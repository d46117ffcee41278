from pathlib import Path
from typing import Any

import click

from routelens.cli.options import analysis_options, iters_option
from routelens.cli.output import Output

PRINTED = ["layer", "iterations", "capsules", "t_score", "d_score", "active", "dead", "dyr", "residual", "steady"]
THRESHOLD = click.FloatRange(0)


@click.command("measures")
@analysis_options
@iters_option()
@click.option("--active", type=THRESHOLD, help="Least activation of an active capsule.", show_default="0.1")
@click.option("--dead", type=THRESHOLD, help="Greatest mean and spread of a dead capsule.", show_default="0.01")
@click.option("--steady", type=THRESHOLD, help="Greatest residual of a steady link.", show_default="0.001")
@click.option("--per-link", is_flag=True, help="Also write the mean, spread and residual of every link.")
def command(out: Path, as_json: bool, iters: list[int] | None, per_link: bool, **inputs: Any) -> None:
    """T and D scores, dead capsules, routing dynamics and the steady state."""
    from routelens import wording
    from routelens.analyses.measures import Measures
    from routelens.analyses.passes import passes
    from routelens.cli.subject import open_subject
    from routelens.plots.measures import plot_measures

    thresholds = {name: value for name in ("active", "dead", "steady") if (value := inputs.pop(name)) is not None}
    subject = open_subject(**inputs)
    output = Output.claimed(out, as_json)
    measured = Measures(**thresholds).over(passes(subject.model, subject.batches, iters))
    table = measured.by_layer()
    output.table("measures", table)
    output.table("measures_capsules", measured.by_capsule())
    if per_link:
        output.table("measures_links", measured.by_link())
    output.figure("measures", plot_measures(table, subject.caption))
    output.show(table if as_json else table[PRINTED], subject.caption)
    output.say(wording.measures(table))
    output.done()
