"""Whom each photo shows, as far as its path says."""

from itertools import zip_longest

from routelens.data.identity import SPLIT_FOLDERS, person_in


def people_in(names: list[str]) -> dict[str, str]:
    """The person in each file's name, else the first folder that sets it apart from other photos, else nothing."""
    folders = [[part for part in name.split("/")[:-1] if part.lower() not in SPLIT_FOLDERS] for name in names]
    shared = next((n for n, level in enumerate(zip_longest(*folders)) if len(set(level)) > 1), 0)
    own = ["".join(each[shared : shared + 1]) for each in folders]
    several = len(set(own) - {""}) > 1
    return {name: person_in(name) or folder * several for name, folder in zip(names, own, strict=True)}
