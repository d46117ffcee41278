"""What `swap-faces` and `swap-parts` share."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from routelens.cli.options import ANY_FOLDER, FOLDER, seed_option, together
from routelens.errors import JobError

if TYPE_CHECKING:
    from routelens.parts.folder import SwappedSet

MOST_SHOWN = 10  # images with skipped boxes; the manifest has them all

swap_options = together(
    click.option("--in", "source", required=True, type=FOLDER, help="Folder of photos, sub-folders included."),
    click.option("--out", required=True, type=ANY_FOLDER, help="A new folder, or the folder of a run to resume."),
    seed_option,
    click.option("--parts", metavar="PART,...", default="", help="Swap only these parts.", show_default="all"),
    click.option("--pair-count", type=click.IntRange(1), help="Pairs to swap.", show_default="as many as fit"),
    click.option("--pairs", metavar="PART:PART,...", default="", help="Swap these pairs in every image."),
    click.option("--unlike-pairs", "unlike", is_flag=True, help="Never pair parts of one kind, such as two eyes."),
    click.option("--blend", is_flag=True, help="Fade each pasted part into its surroundings."),
    click.option("--no-controls", is_flag=True, help="Write only the swapped images, which cannot then be scored."),
    click.option(
        "--format",
        "image_format",
        type=click.Choice(["jpg", "png"]),
        default="jpg",
        show_default=True,
        help="File format of the images that are written.",
    ),
    click.option(
        "--workers", type=click.IntRange(min=1), help="Processes to use.", show_default="one a core, up to 16"
    ),
)


def print_summary(result: SwappedSet, out: Path, controls: bool, no_donor: str) -> None:
    """Print what was done, and the message `no_donor` if an image has no donor control."""
    import pandas as pd

    from routelens.parts.layout import CONTACT_SHEET, FOLDERS, MANIFEST

    manifest = result.manifest
    swapped = manifest[manifest.status == "swapped"]
    reused = f" ({result.reused:,} were done by an earlier run)" if result.reused else ""
    click.echo(f"Swapped {len(swapped):,} of {len(manifest):,} images{reused}.")
    skipped = manifest[manifest.status != "swapped"]
    reasons = [reason.partition(":")[0] or "marked so in the manifest" for reason in skipped.reason]
    for reason, names in skipped.source.groupby(pd.Index(reasons, dtype=object), sort=False):
        click.echo(f"  skipped {len(names):,}: {reason} ({names.iloc[0]}{', ...' * (len(names) > 1)})")
    faulty = manifest[manifest.skipped_boxes != ""]
    for row in faulty.head(MOST_SHOWN).itertuples():
        click.echo(f"  skipped in {row.source}, {row.skipped_boxes}")
    if len(faulty) > MOST_SHOWN:
        click.echo(f"  skipped boxes in {len(faulty) - MOST_SHOWN:,} more images; see {MANIFEST}")
    if result.deleted:
        click.echo(f"  left out {result.deleted:,}, whose rows were deleted; delete {MANIFEST} to get them back")
    if swapped.empty:
        raise JobError(f"nothing was swapped; {out / MANIFEST} gives the reason for each image")
    if controls and (swapped.donor == "").any():
        click.echo(no_donor)
    folders = [FOLDERS["swapped"], *(["controls"] if controls else [])]
    click.echo(f"Wrote {', '.join(str(out / name) for name in [*folders, MANIFEST, CONTACT_SHEET])}")
