from pathlib import Path
from typing import Any

import click

from routelens.cli import options
from routelens.cli.output import Output


@click.command("arrangement")
@click.option(
    "--model",
    "models",
    multiple=True,
    required=True,
    help="A checkpoint, your own model as FILE.py:Class, or hf:NAME. Several may follow.",
)
@click.argument("more_models", nargs=-1, metavar="[MORE MODELS]")
@options.foreign_options
@options.swapped_options
@click.option(
    "--other",
    type=options.FOLDER,
    required=True,
    help="A folder of images that show other things than the swapped object.",
)
@click.option("--layer", "layers", multiple=True, help="A module to read. May be repeated.", show_default="each block")
@click.option(
    "--parts",
    metavar="PART,...",
    default="",
    help="The parts to cut out and rearrange.",
    show_default="all but the brows",
)
@click.option("--batch-size", type=click.IntRange(2), default=16, show_default=True, help="Images at a time.")
@options.together(
    options.limit_option, options.device_option, options.seed_option, options.plugin_option, options.output_options
)
def command(
    models: tuple[str, ...],
    more_models: tuple[str, ...],
    swapped: Path,
    other: Path,
    parts: str,
    device: str,
    seed: int,
    out: Path,
    as_json: bool,
    overwrite: bool,
    **foreign: Any,
) -> None:
    """Which layers of a vision model notice how the parts of an object are arranged?

    Each layer is tested on telling parts in their right places from the same parts in swapped places.
    """
    from routelens.analyses.arrangement import arrangement_result
    from routelens.cli.several import open_models

    choices = {name: foreign.pop(name) for name in ("layers", "data", "all_faces", "limit", "batch_size")}
    networks = open_models(models + more_models, device, seed, foreign)
    output = Output.claimed(out, as_json, overwrite)
    chosen = parts.replace(",", " ").split()
    result, stimuli = arrangement_result(networks, swapped, other, parts=chosen, seed=seed, **choices)
    with output.saving("arrangement") as folder:
        result.write(folder, result.plot())
        stimuli.sheet().save(folder / "arrangement_stimuli.png")
    output.show(result.table if as_json else result.overview, result.caption)
    output.say(result.summary)
    output.done()
