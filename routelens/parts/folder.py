"""A folder of photos in; a swapped set out."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import cv2
import pandas as pd

from routelens.csv_files import write_csv
from routelens.data.images import find_images, read_image
from routelens.errors import InputError
from routelens.files import replacing, sole_writer
from routelens.parts.contact_sheet import SheetRow, contact_sheet
from routelens.parts.donors import choose_donors, donor_pool
from routelens.parts.journal import appending, read_journal
from routelens.parts.landmark_model import find_landmark_model
from routelens.parts.layout import CONTACT_SHEET, FOLDERS, MANIFEST, output_path
from routelens.parts.manifest import manifest_table
from routelens.parts.photo import Donor, PhotoResult, PhotoSwapper, Recipe
from routelens.parts.workers import swappers
from routelens.progress import track

SHEET_ROWS = 8
PHOTOS_PER_WORKER = 300  # a worker takes as long to start as it takes to do these
MAX_DEFAULT_WORKERS = 16


@dataclass(frozen=True)
class SwappedSet:
    manifest: pd.DataFrame
    reused: int  # photos that an earlier run had finished


def swap_faces(
    source: str | Path,
    out: str | Path,
    recipe: Recipe | None = None,
    *,
    donors: Path | None = None,
    landmarks: Path | None = None,
    workers: int | None = 1,
) -> SwappedSet:
    """Swap the parts of the largest face in every photo under `source`, and write the set to `out`.

    `workers=None` chooses a number. More than one starts processes, so a script needs a `__main__` guard.
    """
    source, out, recipe = Path(source), Path(out), recipe or Recipe()
    names = find_images(source)
    if not names:
        raise InputError(f"{source} holds no images")
    _refuse_overlap(source, names, out)
    if donors:
        _refuse_overlap(donors, find_images(donors), out)
    _refuse_links_out(out, names, recipe)
    build = partial(PhotoSwapper, source, out, recipe, find_landmark_model(landmarks))
    workers = workers or min(cv2.getNumberOfCPUs(), MAX_DEFAULT_WORKERS, 1 + len(names) // PHOTOS_PER_WORKER)

    with sole_writer(out / MANIFEST), swappers(build, workers) as run:
        earlier = read_journal(out, {"input folder": str(source.resolve()), **asdict(recipe)})
        pool = donor_pool(donors or source, run) if recipe.controls else []
        if donors and recipe.controls and not pool:
            raise InputError(f"no face was found among the donors in {donors}")
        donor_of = dict(zip(names, choose_donors(pool, names, recipe.seed), strict=True))
        stamps = {name: _stamp(source / name, donor_of[name]) for name in names}
        done = {
            name: outcome
            for name, (stamp, outcome) in earlier.items()
            if stamp == stamps.get(name) and _is_whole(out, outcome)
        }
        _remove_outputs(out, (outcome for name, (_, outcome) in earlier.items() if name not in done))

        pending = [name for name in names if name not in done]
        with appending(out) as note:
            swapping = run(PhotoSwapper.swap, pending, [donor_of[name] for name in pending])
            for outcome in track(swapping, "Swapping face parts", len(pending)):
                note(stamps[outcome.source], outcome)
                done[outcome.source] = outcome

        outcomes = [done[name] for name in names]
        manifest = manifest_table(outcomes)
        write_csv(manifest, out / MANIFEST)
        _write_contact_sheet(source, out, [outcome for outcome in outcomes if outcome.files])
    return SwappedSet(manifest, reused=len(names) - len(pending))


def _refuse_overlap(source: Path, names: list[str], out: Path) -> None:
    """Compare folders by what they are, not by their spelling: links, `..` and letter case all count."""
    photos = [source / name for name in names]
    folders = {folder.resolve() for folder in {source, *(photo.parent for photo in photos)}}
    linked = {photo.resolve().parent for photo in photos if photo.is_symlink()}
    if _any_within([out.resolve()], folders) or (out.exists() and _any_within(folders | linked, [out])):
        raise InputError(f"--out {out} overlaps the photos in {source}; give a folder outside them")


def _any_within(paths: Iterable[Path], folders: Iterable[Path]) -> bool:
    def inode(path: Path) -> tuple[int, int]:
        status = path.stat()
        return status.st_dev, status.st_ino

    lineage = {ancestor for path in paths for ancestor in (path, *path.parents)}
    return not {inode(path) for path in lineage if path.exists()}.isdisjoint(map(inode, folders))


def _refuse_links_out(out: Path, names: list[str], recipe: Recipe) -> None:
    one_of_each_folder = {name.rpartition("/")[0]: name for name in names}.values()
    for folder in {
        (out / output_path(n, kind, recipe.image_format)).parent for n in one_of_each_folder for kind in FOLDERS
    }:
        if not folder.resolve().is_relative_to(out.resolve()):
            raise InputError(f"{folder} leads out of {out} through a link; give a new or empty --out")


def _stamp(photo: Path, donor: Donor | None) -> str:
    """Changes whenever the photo must be done again."""
    if not photo.exists():  # a broken link
        return ""
    status = photo.stat()
    return f"{status.st_size} {status.st_mtime_ns} {status.st_mode} {donor and (donor.name, donor.digest)}"


def _is_whole(out: Path, outcome: PhotoResult) -> bool:
    return all(
        (out / file).is_file() and (out / file).stat().st_size == outcome.sizes.get(kind)
        for kind, file in outcome.files.items()
    )


def _remove_outputs(out: Path, outcomes: Iterable[PhotoResult]) -> None:
    for outcome in outcomes:
        for file in outcome.files.values():
            (out / file).unlink(missing_ok=True)


def _write_contact_sheet(source: Path, out: Path, swapped: list[PhotoResult]) -> None:
    if not swapped:
        (out / CONTACT_SHEET).unlink(missing_ok=True)
        return
    rows = (
        SheetRow(
            before=read_image(source / outcome.source),
            face=outcome.face,
            landmarks=outcome.landmarks,
            after={kind: read_image(out / file) for kind, file in outcome.files.items() if kind != "intact"},
        )
        for outcome in swapped[:: max(1, len(swapped) // SHEET_ROWS)][:SHEET_ROWS]
    )
    with replacing(out / CONTACT_SHEET) as file:
        contact_sheet(rows).save(file, "PNG", compress_level=1)
