"""The record of finished photos that lets an interrupted run go on where it stopped."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from routelens.errors import InputError
from routelens.files import replacing
from routelens.parts.photo import PhotoResult

JOURNAL = ".swap-faces.jsonl"  # a line of settings, then a line for each photo
SETTING_NAMES = {
    "pairing": "choice of pairs",
    "unlike": "setting of --unlike-pairs",
    "blend": "setting of --blend",
    "controls": "setting of --no-controls",
    "image_format": "--format",
}

Entry = tuple[str, PhotoResult]  # a stamp of what the result was made from, and the result


def read_journal(out: Path, settings: dict[str, Any]) -> dict[str, Entry]:
    """What earlier runs did, by photo. Refuses a folder that holds anything but a run with these settings."""
    if not (out / JOURNAL).exists():
        if any(not path.name.startswith(".") for path in out.iterdir()):
            raise InputError(f"{out} already holds other files; give a new or empty --out")
        with replacing(out / JOURNAL, durable=True) as file:
            file.write(json.dumps(settings).encode())
        return {}

    header, *lines = (out / JOURNAL).read_bytes().split(b"\n")
    try:
        earlier = json.loads(header)
    except ValueError:
        raise InputError(f"{out / JOURNAL} is damaged; give a new or empty --out") from None
    if changed := [key for key, value in json.loads(json.dumps(settings)).items() if earlier.get(key, False) != value]:
        differs = " and ".join(SETTING_NAMES.get(key, key) for key in changed)
        raise InputError(f"{out} holds a run with another {differs}; repeat its options, or give a new or empty --out")
    entries = {}
    for line in lines:
        with suppress(ValueError):  # a line that was cut short; its photo is done again
            stamp, result = json.loads(line)
            entries[result["source"]] = stamp, PhotoResult(**result)
    return entries


@contextmanager
def appending(out: Path) -> Iterator[Callable[[str, PhotoResult], object]]:
    with (out / JOURNAL).open("ab", buffering=0) as file:
        # The line break goes first, so that an entry never continues one that was cut short.
        yield lambda stamp, result: file.write(b"\n" + json.dumps([stamp, vars(result)]).encode())
