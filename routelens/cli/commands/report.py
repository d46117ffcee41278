from pathlib import Path
from typing import Any

import click

from routelens.cli.options import FOLDER, analysis_options, by_option, iters_option
from routelens.cli.output import Output


@click.command("report")
@analysis_options
@click.argument("more_models", nargs=-1, metavar="[MORE CHECKPOINTS]")
@iters_option(shown="1..10")
@by_option
@click.option(
    "--image", "files", type=Path, multiple=True, help="An image to explore, with its parse tree. May be repeated."
)
@click.option(
    "--swapped",
    type=FOLDER,
    help="The --out folder of swap-faces. Adds the face test.",
)
@click.option("--face-class", help="Its name or number.", show_default="the class that holds these faces")
def command(out: Path, as_json: bool, overwrite: bool, more_models: tuple[str, ...], **options: Any) -> None:
    """Run every analysis that applies, and put the results on one page.

    `--model a.pt b.pt` compares checkpoints. It reads 1,000 images unless --limit says otherwise.
    """
    from routelens.cli.reporting import open_report, publish
    from routelens.cli.subject import by_short_name
    from routelens.report.page import Report

    named = by_short_name([options.pop("model"), *more_models]).items()
    output = Output.claimed(out, as_json, overwrite)
    publish(Report({name: open_report(model=model, **options) for name, model in named}), output)
