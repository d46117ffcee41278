from pathlib import Path
from typing import Any

import click

from routelens.cli.options import analysis_options, iters_option
from routelens.cli.output import Output


@click.command("entropy")
@analysis_options
@iters_option()
def command(out: Path, as_json: bool, iters: list[int] | None, **inputs: Any) -> None:
    """Routing entropy by layer, beside input-parent information."""
    from routelens.cli.analyses import run_entropy
    from routelens.cli.subject import open_subject

    run_entropy(open_subject(**inputs), iters, Output.claimed(out, as_json))
