from pathlib import Path
from typing import Any

import click

from routelens.cli.options import analysis_options, iters_option
from routelens.cli.output import Output


@click.command("agreement")
@analysis_options
@iters_option()
def command(out: Path, as_json: bool, iters: list[int] | None, **inputs: Any) -> None:
    """The class before routing against the class that the links point to."""
    from routelens.cli.analyses import run_agreement
    from routelens.cli.subject import open_subject

    run_agreement(open_subject(**inputs), iters, Output.claimed(out, as_json))
