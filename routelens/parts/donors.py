"""Whose parts go into the donor control."""

from itertools import repeat
from pathlib import Path

from routelens.data.identity import SPLIT_FOLDERS, identity_of, stable_fraction
from routelens.parts.layout import file_digest
from routelens.parts.photo import Donor, Photo, PhotoSwapper, Recipe
from routelens.parts.workers import MethodMap

POOL_SIZE = 64


def donor_pool(folder: Path, photos: list[Photo], run: MethodMap) -> list[Donor]:
    """The parts of about POOL_SIZE people. Those whom training on this folder would hold out come first."""

    def precedence(photo: Photo) -> tuple[bool, float]:
        in_train_folder = any(SPLIT_FOLDERS.get(part.lower()) == "train" for part in photo.name.split("/"))
        return in_train_folder, stable_fraction(identity_of(photo.name))

    ordered = sorted(photos, key=precedence)
    one_of_each = {photo.person or photo.name: photo for photo in ordered}
    others = [photo for photo in ordered if one_of_each[photo.person or photo.name] is not photo]
    pool: dict[str, Donor] = {}
    for candidates in (list(one_of_each.values()), others):
        for start in range(0, len(candidates), POOL_SIZE):
            if len({donor.digest for donor in pool.values()}) < 2:  # one person cannot give to themselves
                found = run(PhotoSwapper.as_donor, repeat(folder), candidates[start : start + POOL_SIZE])
                pool = {donor.person or donor.name: donor for donor in found if donor} | pool
    return list(pool.values())


def choose_donor(pool: list[Donor], folder: Path, photo: Photo, recipe: Recipe) -> Donor | None:
    """Another person of the pool, if there is one. `folder` is the photo's input folder, with links resolved.

    Where boxes are given, those who have most of the swapped parts are preferred, then most of the photo's other parts.
    """
    path = folder / photo.name
    digest = ""
    if path.is_file() and path.stat().st_size in {donor.size for donor in pool}:  # most files need not be read
        digest = file_digest(path)
    people = {photo.person, *(donor.person for donor in pool if donor.digest == digest)} - {""}
    own_names = {*people, folder.name, *photo.name.split("/")[:-1]}
    others = [
        donor
        for donor in pool
        if donor.digest != digest and donor.person not in own_names and people.isdisjoint(donor.folders)
    ]
    for wanted in (set().union(*recipe.pairs_for(photo)), set(photo.boxes.parts)) if photo.boxes else ():
        most = max((len(wanted & donor.parts.keys()) for donor in others), default=0)
        others = [donor for donor in others if len(wanted & donor.parts.keys()) == most]
    return others[int(stable_fraction(recipe.seed, photo.name, "donor") * len(others))] if others else None
