"""Whose parts go into the donor control."""

from itertools import repeat
from pathlib import Path

from routelens.data.folders import SPLIT_FOLDERS
from routelens.data.identity import identity_of, stable_fraction
from routelens.data.images import find_images
from routelens.parts.photo import Donor, PhotoSwapper
from routelens.parts.workers import MethodMap

POOL_SIZE = 64


def donor_pool(folder: Path, run: MethodMap) -> list[Donor]:
    """The parts of up to POOL_SIZE people, first those whom training on this folder would hold out."""

    def precedence(name: str) -> tuple[bool, float]:
        in_train_folder = any(SPLIT_FOLDERS.get(part.lower()) == "train" for part in name.split("/"))
        return in_train_folder, stable_fraction(identity_of(name))

    candidates = list({identity_of(name): name for name in sorted(find_images(folder), key=precedence)}.values())
    for start in range(0, len(candidates), POOL_SIZE):
        found = run(PhotoSwapper.as_donor, repeat(folder), candidates[start : start + POOL_SIZE])
        if pool := [donor for donor in found if donor]:
            return pool
    return []


def choose_donors(pool: list[Donor], names: list[str], seed: int) -> list[Donor | None]:
    """For each photo another person of the pool, if there is one."""
    identities = [identity_of(donor.name) for donor in pool]

    def choose(name: str) -> Donor | None:
        own = identity_of(name)
        others = [donor for donor, identity in zip(pool, identities, strict=True) if identity != own]
        return others[int(stable_fraction(seed, name, "donor") * len(others))] if others else None

    return [choose(name) for name in names]
