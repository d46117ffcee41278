from pathlib import Path
from typing import Any

import click

from routelens.cli.options import analysis_options, iters_option
from routelens.cli.output import Output


@click.command("polarization")
@analysis_options
@iters_option(shown="1..10, if the count can be set")
def command(out: Path, as_json: bool, iters: list[int] | None, **inputs: Any) -> None:
    """Histograms of the links by layer and iteration count."""
    from routelens.cli.analyses import run_polarization, usual_sweep
    from routelens.cli.subject import open_subject

    subject = open_subject(**inputs)
    run_polarization(subject, iters or usual_sweep(subject), Output.claimed(out, as_json))
