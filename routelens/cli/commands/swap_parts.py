from pathlib import Path
from typing import Any

import click

from routelens.cli.options import FILE
from routelens.cli.swapping import print_summary, swap_options


@click.command("swap-parts")
@click.option(
    "--boxes",
    required=True,
    type=FILE,
    help="A CSV file with the columns image, part, x, y, width and height, or COCO keypoints as .json.",
)
@swap_options
def command(
    source: Path,
    boxes: Path,
    out: Path,
    parts: str,
    pair_count: int | None,
    pairs: str,
    no_controls: bool,
    workers: int | None,
    **choices: Any,
) -> None:
    """Interchange the parts of any object, given their boxes. It writes the same files as swap-faces."""
    from routelens.data.images import find_images
    from routelens.parts.boxes import read_boxes, respelled
    from routelens.parts.folder import swap_folder
    from routelens.parts.pairing import Pairing, parse_pairs
    from routelens.parts.photo import Recipe

    given = read_boxes(boxes, source, find_images(source))
    known = {part for image in given.values() for part in image.parts}
    if len(known) < 2:
        skipped = next((f"; in {name}, {each.skipped[0]}" for name, each in given.items() if each.skipped), "")
        raise click.UsageError(f"{boxes} has usable boxes for fewer than two parts{skipped}")
    fixed = parse_pairs(respelled(pairs, known))
    pairing = Pairing(tuple(respelled(parts, known).replace(",", " ").split()), pair_count, fixed, known)
    recipe = Recipe(pairing, controls=not no_controls, **choices)
    no_donor = "Some images have no donor control, since no other image has the same parts. Is a name misspelt?"
    print_summary(swap_folder(source, out, recipe, boxes=given, workers=workers), out, recipe.controls, no_donor)
