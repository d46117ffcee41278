"""Loading `--weights` into someone's model. The file is read as tensors only, so it cannot run code."""

import re
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from routelens.errors import InputError, first_line
from routelens.models.checkpoint import read_tensors

# What DataParallel and torch.compile add to the names, in any order.
WRAPPING = re.compile(r"^(?:module\.|_orig_mod\.)+|(?<=\.)_orig_mod\.")
# What training checkpoints hold beside their weights: scores, settings, paths and dates.
EXTRAS = [
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    *("numpy.dtype", "numpy.ndarray", "argparse.Namespace", "types.SimpleNamespace"),
    *(f"pathlib{module}.{name}" for module in ("", "._local") for name in ("PosixPath", "WindowsPath")),
    *("datetime.datetime", "datetime.date", "datetime.timedelta"),
]


class _Ignored:
    """Stands in for each of the extras, so that not even their code runs."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def load_weights(model: nn.Module, path: Path) -> None:
    """Load the weights in `path`. All must fit, or a partly untrained model would be analysed without warning."""
    own = {_plain(name): name for name in model.state_dict()}
    found = {place: {_plain(name): x for name, x in each.items()} for place, each in _state_dicts(_read(path))}
    if not found:
        raise InputError(f"{path} holds no state dict; save one with torch.save(model.state_dict(), path)")
    fitting = [place for place, weights in found.items() if weights.keys() == own.keys()]
    if len(fitting) > 1:
        raise InputError(f"{path} holds several sets of weights ({', '.join(fitting)}); save the one that you mean")
    weights = found[fitting[0]] if fitting else max(found.values(), key=lambda each: len(each.keys() & own.keys()))
    try:
        result = model.load_state_dict({own.get(name, name): tensor for name, tensor in weights.items()}, strict=False)
    except RuntimeError as error:
        reason = str(error).splitlines()[:2][-1].strip()  # torch's first line only names the class
        raise InputError(f"{path} does not fit the model: {reason}") from error
    # A weight that has two names is stored under only one of them in a safetensors file.
    tensors = model.state_dict(keep_vars=True)
    loaded = {id(tensor) for name, tensor in tensors.items() if name not in result.missing_keys}
    missing = [name for name in result.missing_keys if id(tensors[name]) not in loaded]
    if missing or result.unexpected_keys:
        lacking, spare = _listed(missing), _listed(result.unexpected_keys)
        raise InputError(f"{path} does not fit the model: missing from it, {lacking}; unknown to the model, {spare}")


def _read(path: Path) -> Any:
    if path.suffix == ".safetensors" and path.is_file():
        try:
            return safetensors.torch.load_file(path)
        except safetensors.SafetensorError as error:
            raise InputError(f"{path} is cut short, damaged or not a safetensors file ({first_line(error)})") from error
    with torch.serialization.safe_globals([(_Ignored, name) for name in EXTRAS]):
        return read_tensors(path)


def _state_dicts(contents: Any, place: str = "") -> list[tuple[str, dict[str, Any]]]:
    """The file itself, or those of its parts that map names to tensors, as a training checkpoint has."""
    if not isinstance(contents, dict):
        return []
    nested = [found for key, part in contents.items() if not place for found in _state_dicts(part, str(key))]
    named = all(isinstance(key, str) for key in contents)
    holds_tensors = any(isinstance(value, Tensor) for value in contents.values())
    return [(place, contents), *nested] if named and holds_tensors else nested


def _plain(name: str) -> str:
    return WRAPPING.sub("", name)


def _listed(names: list[str]) -> str:
    return (", ".join(names[:3]) or "nothing") + (f" and {len(names) - 3} more" if len(names) > 3 else "")
