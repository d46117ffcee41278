"""Data sets that are generated from a seed. Their options follow the name: `scenes:objects=7,noise=0.1`."""

from dataclasses import fields
from typing import Any, Protocol

from routelens.data.dataset import Dataset, Split
from routelens.data.multi_mnist import MultiMnist
from routelens.data.scene_images import SceneImages
from routelens.data.scenes import Scenes
from routelens.errors import InputError, unknown


class Generator(Protocol):
    """A dataclass whose fields are the options. Each has a default, which gives its type.

    If the class names an IDX set as `made_from`, `read` is also given the same split of that.
    """

    def read(self, split: Split, *made_from: Dataset) -> Dataset: ...


GENERATORS: dict[str, Any] = {"scenes": Scenes, "scene-images": SceneImages, "multi-mnist": MultiMnist}


def is_generated(data: str) -> bool:
    return data.partition(":")[0] in GENERATORS


def generator_of(data: str) -> Generator:
    """An option that is given twice takes its last value, so that options can be added to any name."""
    name, _, options = data.partition(":")
    if name not in GENERATORS:
        raise unknown("generated data set", name, GENERATORS)
    types: dict[str, type] = {each.name: type(each.default) for each in fields(GENERATORS[name])}
    values = {}
    for option in filter(None, options.split(",")):
        key, equals, text = (part.strip() for part in option.partition("="))
        if not equals:
            raise InputError(f"write the options of {name} as {name}:NAME=VALUE,NAME=VALUE, not {option!r}")
        if key not in types:
            raise unknown(f"option of {name}", key, types)
        try:
            values[key] = types[key](text)
        except ValueError:
            wanted = "a whole number" if types[key] is int else "a number"
            raise InputError(f"{key} must be {wanted}, not {text!r}") from None
    return GENERATORS[name](**values)
