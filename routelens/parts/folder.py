"""A folder of photos in; a swapped set out."""

import zlib
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import cv2
import pandas as pd

from routelens.data.images import find_images, read_image
from routelens.errors import InputError
from routelens.files import replacing, sole_writer
from routelens.parts.boxes import GivenBoxes, read_boxes
from routelens.parts.contact_sheet import SheetRow, contact_sheet
from routelens.parts.curation import Curation
from routelens.parts.donors import choose_donor, donor_pool
from routelens.parts.journal import appending, read_journal
from routelens.parts.landmark_model import find_landmark_model
from routelens.parts.layout import CONTACT_SHEET, FOLDERS, MANIFEST, output_path
from routelens.parts.manifest import manifest_table
from routelens.parts.people import people_in
from routelens.parts.photo import Donor, Photo, PhotoResult, PhotoSwapper, Recipe
from routelens.parts.workers import MethodMap, swappers
from routelens.progress import track

SHEET_ROWS = 8
PHOTOS_PER_WORKER = 300  # starting a worker takes as long as swapping this many photos
MAX_DEFAULT_WORKERS = 16


@dataclass(frozen=True)
class SwappedSet:
    """What a run of `swap_faces` did."""

    manifest: pd.DataFrame
    reused: int  # swapped photos that an earlier run had finished
    deleted: int  # rows that someone had deleted from the manifest, and that stay out


def swap_faces(
    source: str | Path,
    out: str | Path,
    recipe: Recipe | None = None,
    *,
    donors: str | Path | None = None,
    landmarks: str | Path | None = None,
    workers: int | None = 1,
) -> SwappedSet:
    """Swap the brows, eyes, nose and mouth of the largest face in every photo of a folder.

    - `source`: the folder of photos. Its sub-folders are read too.
    - `out`: a new folder for the swapped faces, their controls and `manifest.csv`, or that of a run to go on with.
    - `recipe`: a `routelens.parts.photo.Recipe`, which sets the pairs, the seed, blending and the file format.
    - `donors`: a folder of photos that give their parts to the donor control. By default, `source`.
    - `landmarks`: the file of dlib's 68-landmark model. By default, Debian's copy or a download.
    - `workers`: the number of processes, or `None` for one a core.

    Returns an object whose `manifest` is a DataFrame with one row for each photo.
    """
    donors, landmarks = (Path(path) if path else None for path in (donors, landmarks))
    return swap_folder(Path(source), Path(out), recipe or Recipe(), donors=donors, landmarks=landmarks, workers=workers)


def swap_parts_in_folder(
    source: str | Path, boxes: str | Path, out: str | Path, recipe: Recipe | None = None, *, workers: int | None = 1
) -> SwappedSet:
    """Swap the parts of any object in every image of a folder, given the boxes of those parts.

    - `boxes`: a CSV file with the columns image, part, x, y, width and height, or a .json file of COCO keypoints.
    - `source`, `out`, `recipe`, `workers`: as in `swap_faces`.

    Returns what `swap_faces` returns, and writes the same files.
    """
    given = read_boxes(Path(boxes), Path(source), find_images(Path(source)))
    return swap_folder(Path(source), Path(out), recipe or Recipe(), boxes=given, workers=workers)


def swap_folder(
    source: Path,
    out: Path,
    recipe: Recipe,
    *,
    boxes: dict[str, GivenBoxes] | None = None,
    donors: Path | None = None,
    landmarks: Path | None = None,
    workers: int | None = 1,
) -> SwappedSet:
    """Swap every photo that an earlier run has not done. Without `boxes`, the parts are those of its largest face."""
    names = find_images(source)
    if not names:
        raise InputError(f"{source} holds no images")
    _refuse_overlap(source, names, out)
    if donors:
        _refuse_overlap(donors, find_images(donors), out)
    _refuse_links_out(out, names, recipe)
    build = partial(PhotoSwapper, source, out, recipe, None if boxes else find_landmark_model(landmarks))
    workers = workers or min(cv2.getNumberOfCPUs(), MAX_DEFAULT_WORKERS, 1 + len(names) // PHOTOS_PER_WORKER)
    settings = {"input folder": str(source.resolve()), "source of parts": bool(boxes), **asdict(recipe)}
    people = dict.fromkeys(names, "") if boxes else people_in(names)  # a folder of objects is seldom one object

    with sole_writer(out / MANIFEST), swappers(build, workers) as run:
        earlier = read_journal(out, settings)
        curation = Curation(out, [result for _, result in earlier.values()])
        known = people | curation.people()
        photos = [Photo(name, known[name], boxes.get(name, GivenBoxes()) if boxes else None) for name in names]
        pool = _donor_pool(source, photos, donors, run) if recipe.controls else []
        rejected, folder = curation.rejected(), source.resolve()
        pool = [donor for donor in pool if donor.digest not in rejected]
        donor_of = {photo.name: choose_donor(pool, folder, photo, recipe) for photo in photos}
        stamps = {photo.name: _stamp(source, photo, donor_of[photo.name]) for photo in photos}
        done = {
            name: result
            for name, (stamp, result) in earlier.items()
            if stamp == stamps.get(name) and _is_whole(out, result)
        }
        _remove_outputs(out, (result for name, (_, result) in earlier.items() if name not in done))

        pending = [photo for photo in photos if photo.name not in done]
        with appending(out) as note:
            swapping = run(PhotoSwapper.swap, pending, [donor_of[photo.name] for photo in pending])
            for result in track(swapping, "Swapping parts", len(pending)):
                note(stamps[result.source], result)
                done[result.source] = result

        results = [done[name] for name in names]
        results += [PhotoResult(name, "no such image") for name in sorted((boxes or {}).keys() - set(names))]
        manifest = curation.write(manifest_table(results, people))
        kept = [results[row] for row in manifest.index[manifest.status == "swapped"]]
        _write_contact_sheet(source, out, [result for result in kept if result.files])
    reused = len({result.source for result in kept} - {photo.name for photo in pending})
    return SwappedSet(manifest.reset_index(drop=True), reused, len(results) - len(manifest))


def _donor_pool(source: Path, photos: list[Photo], donors: Path | None, run: MethodMap) -> list[Donor]:
    candidates = [Photo(*each) for each in people_in(find_images(donors)).items()] if donors else photos
    pool = donor_pool(donors or source, candidates, run)
    if donors and not pool:
        raise InputError(f"no face was found among the donors in {donors}")
    return pool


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


def _stamp(folder: Path, photo: Photo, donor: Donor | None) -> str:
    """A text that changes whenever the photo must be done again."""
    if not (folder / photo.name).exists():  # a broken link
        return str(photo.boxes)
    status = (folder / photo.name).stat()
    given = donor and (donor.name, donor.digest, [zlib.crc32(part.data) for part in donor.parts.values()])
    return f"{status.st_size} {status.st_mtime_ns} {status.st_mode} {given} {photo.boxes}"


def _is_whole(out: Path, result: PhotoResult) -> bool:
    return all(
        (out / file).is_file() and (out / file).stat().st_size == result.sizes.get(kind)
        for kind, file in result.files.items()
    )


def _remove_outputs(out: Path, results: Iterable[PhotoResult]) -> None:
    for result in results:
        for file in result.files.values():
            (out / file).unlink(missing_ok=True)


def _write_contact_sheet(source: Path, out: Path, swapped: list[PhotoResult]) -> None:
    if not swapped:
        (out / CONTACT_SHEET).unlink(missing_ok=True)
        return
    rows = (
        SheetRow(
            name=result.source,
            before=read_image(source / result.source),
            face=result.face,
            landmarks=result.landmarks,
            boxes=result.boxes,
            after={kind: read_image(out / file) for kind, file in result.files.items() if kind != "intact"},
        )
        for result in swapped[:: max(1, len(swapped) // SHEET_ROWS)][:SHEET_ROWS]
    )
    with replacing(out / CONTACT_SHEET) as file:
        contact_sheet(rows).save(file, "PNG", compress_level=1)
