from typing import Any

import click

from routelens.cli.analysis_command import Request, shared_options


@click.command("analyze")
@click.argument("names", nargs=-1, required=True, metavar="ANALYSIS...")
@shared_options
def command(names: tuple[str, ...], **values: Any) -> None:
    """Run several analyses from one pass over the data, as in `routelens analyze entropy agreement`."""
    from routelens.analyses.analysis import find_analysis

    for name in names:  # before any data is read
        find_analysis(name)
    request = Request.of(**values)
    request.output.publish(request.analyze(list(dict.fromkeys(names))))
