from typing import Any

import click

from routelens.cli.analysis_command import Request, shared_options

USUAL_LIMIT = 256  # enough to find a few images of each group


@click.command("slots")
@shared_options
def command(**values: Any) -> None:
    """Draw each slot's mask on the image, for Slot Attention and Soft MoE."""
    request = Request.of(**values, usual_limit=USUAL_LIMIT)
    request.output.publish(request.analyze(["slots"]))
