from pathlib import Path
from typing import Any

import click

from routelens.cli.options import FILE, FOLDER
from routelens.cli.swapping import print_summary, swap_options


@click.command("swap-faces")
@swap_options
@click.option("--donors", type=FOLDER, help="Take the donor control's parts from these photos.", show_default="--in")
@click.option(
    "--landmarks", type=FILE, help="dlib's 68-landmark model.", show_default="Debian's copy, else downloaded once"
)
def command(
    source: Path,
    out: Path,
    parts: str,
    pair_count: int | None,
    pairs: str,
    no_controls: bool,
    donors: Path | None,
    landmarks: Path | None,
    workers: int | None,
    **choices: Any,
) -> None:
    """Interchange the brows, eyes, nose and mouth of every face in a folder.

    The parts are right_brow, left_brow, nose, right_eye, left_eye and mouth. dlib's landmark model was trained on
    iBUG 300-W, whose terms rule out commercial use.
    """
    from routelens.parts.folder import swap_faces
    from routelens.parts.pairing import Pairing, parse_pairs
    from routelens.parts.photo import Recipe

    pairing = Pairing(tuple(parts.replace(",", " ").split()), pair_count, parse_pairs(pairs))
    recipe = Recipe(pairing, controls=not no_controls, **choices)
    result = swap_faces(source, out, recipe, donors=donors, landmarks=landmarks, workers=workers)
    no_donor = "There is no second person to take parts from; give --donors for the donor control."
    print_summary(result, out, recipe.controls, no_donor)
