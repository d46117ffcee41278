from collections import Counter
from pathlib import Path

import click

from routelens.cli.options import ANY_FOLDER, FILE, FOLDER, seed_option
from routelens.errors import JobError


@click.command("swap-faces")
@click.option("--in", "source", required=True, type=FOLDER, help="Folder of photos, sub-folders included.")
@click.option(
    "--out",
    required=True,
    type=ANY_FOLDER,
    help="A new folder, or that of a run to go on with.",
)
@seed_option
@click.option(
    "--parts",
    metavar="PART,...",
    default="",
    help="Draw pairs from these.",
    show_default="right_brow, left_brow, nose, right_eye, left_eye, mouth",
)
@click.option("--pair-count", type=click.IntRange(1, 3), help="Pairs for each face.", show_default="as many as fit")
@click.option("--pairs", metavar="PART:PART,...", default="", help="The same pairs for every face.")
@click.option("--blend", is_flag=True, help="Fade each pasted part into its surroundings.")
@click.option("--no-controls", is_flag=True, help="Write only the swapped images, which cannot then be scored.")
@click.option("--donors", type=FOLDER, help="Take the donor control's parts from these photos.", show_default="--in")
@click.option(
    "--format",
    "image_format",
    type=click.Choice(["jpg", "png"]),
    default="jpg",
    show_default=True,
    help="Of every image written.",
)
@click.option(
    "--landmarks",
    type=FILE,
    help="dlib's 68-landmark model.",
    show_default="Debian's copy, else downloaded once",
)
@click.option("--workers", type=click.IntRange(min=1), help="Processes.", show_default="one a core, up to 16")
def command(
    source: Path,
    out: Path,
    seed: int,
    parts: str,
    pair_count: int | None,
    pairs: str,
    blend: bool,
    no_controls: bool,
    donors: Path | None,
    image_format: str,
    landmarks: Path | None,
    workers: int | None,
) -> None:
    """Interchange the brows, eyes, nose and mouth of every face in a folder.

    dlib's landmark model was trained on iBUG 300-W, whose terms rule out commercial use.
    """
    from routelens.parts.face_parts import Pairing, parse_pairs
    from routelens.parts.folder import swap_faces
    from routelens.parts.layout import CONTACT_SHEET, FOLDERS, MANIFEST
    from routelens.parts.photo import Recipe

    pairing = Pairing(tuple(parts.replace(",", " ").split()), pair_count, parse_pairs(pairs))
    recipe = Recipe(pairing, seed, blend, not no_controls, image_format)
    result = swap_faces(source, out, recipe, donors=donors, landmarks=landmarks, workers=workers)

    manifest = result.manifest
    swapped = manifest[manifest.status == "swapped"]
    reused = f" ({result.reused:,} were done by an earlier run)" if result.reused else ""
    click.echo(f"Swapped {len(swapped):,} of {len(manifest):,} images{reused}.")
    for reason, count in Counter(reason.partition(":")[0] for reason in manifest.reason if reason).items():
        click.echo(f"  skipped {count:,}: {reason}")
    if swapped.empty:
        raise JobError(f"no face was swapped; {out / MANIFEST} gives the reason for each image")
    if recipe.controls and (swapped.donor == "").any():
        click.echo("There is no second person to take parts from; give --donors for the donor control.")
    folders = [FOLDERS["swapped"], *(["controls"] if recipe.controls else [])]
    click.echo(f"Wrote {', '.join(str(out / name) for name in [*folders, MANIFEST, CONTACT_SHEET])}")
