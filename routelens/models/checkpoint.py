"""Checkpoints: tensors and plain values only, so that opening one never runs code."""

import pickle
import zipfile
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import nn

from routelens.data.binary import opened_zip
from routelens.devices import find_device
from routelens.errors import InputError, first_line
from routelens.files import replacing
from routelens.models.inputs import Task
from routelens.models.layers import routing_holders
from routelens.models.network import Network, network_of
from routelens.models.wrapping import unwrapped
from routelens.routing import Routing

FORMAT, FORMAT_VERSION = "routelens checkpoint", 1


def save(model: nn.Module, path: str | Path, **extra: Any) -> None:
    """Save a model as a checkpoint that `load` can rebuild it from.

    - `model`: a model from `build`, `train` or `load`. For any other, save its `state_dict()` yourself.
    - `path`: the file to write. An existing file is replaced only once the new one is complete.
    - `extra`: further tensors or plain values to store in the file.
    """
    if (network := network_of(model)) is None:
        kind = type(unwrapped(model)).__name__
        raise InputError(
            f"only built-in models and those of `train` have checkpoints; save a {kind}'s state_dict() instead"
        )
    model = network
    contents = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "task": asdict(model.task),
        "info": model.info | _routing_now(model),
        "weights": {name: tensor.cpu() for name, tensor in model.state_dict().items()},
        **extra,
    }
    with replacing(Path(path), durable=True) as file:
        try:
            torch.save(contents, file)
        except RuntimeError as error:  # after a full disk or Ctrl-C, torch's zip writer fails an assertion as it closes
            if isinstance(error.__context__, OSError | KeyboardInterrupt):
                raise error.__context__ from None
            raise


def _routing_now(model: Network) -> dict[str, Any]:
    """How the layers route at this moment, which inside `rerouted` is not how they were built."""
    plans = {name: layer.routing.described() for name, layer in routing_holders(model).items()}
    built = Routing(**model.info["routing"]).described()
    changed = {name: plan for name, plan in plans.items() if plan != built}
    return {"rerouted": changed} if changed or "rerouted" in model.info else {}


def read_tensors(path: Path) -> Any:
    """What a PyTorch file holds, provided that it is whole and holds no code."""
    if not path.is_file():
        raise InputError(f"{path} is a folder, not a checkpoint" if path.is_dir() else f"no checkpoint at {path}")
    with path.open("rb") as file:
        signature = file.read(2)
    if signature not in (b"PK", b"\x80\x02"):  # a zip archive, or the pickle that torch wrote before 1.6
        raise InputError(f"{path} is not a PyTorch checkpoint" if signature else f"{path} is empty")
    try:
        if signature == b"PK":
            with opened_zip(path) as archive:
                if archive.testzip():  # torch.load does not look at the checksums
                    raise zipfile.BadZipFile("a checksum does not match")
        return torch.load(path, map_location="cpu", weights_only=True)
    except InputError:
        raise
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} holds Python objects, and opening it would run their code; it was not opened. "
            "If you trust it, load it yourself and save only model.state_dict()"
        ) from error
    except Exception as error:  # torch's readers raise whatever the bytes lead them to
        raise InputError(f"{path} is cut short, damaged or not a PyTorch checkpoint ({first_line(error)})") from error


def read_checkpoint(path: Path) -> dict[str, Any]:
    contents = read_tensors(path)
    if not isinstance(contents, dict) or contents.get("format") != FORMAT:
        raise InputError(
            f"{path} is not a routelens checkpoint: it does not say what model it is for. "
            f"For a model of your own, give --model FILE.py:Class --weights {path}"
        )
    if contents.get("format_version") != FORMAT_VERSION:
        raise InputError(
            f"{path} has checkpoint format {contents.get('format_version')}, and this routelens reads "
            f"format {FORMAT_VERSION}; upgrade routelens"
        )
    return contents


def rebuild(
    path: Path, device: str | torch.device, build: Callable[[dict[str, Any], Task, Routing], Network]
) -> Network:
    """Make the model that a checkpoint describes with `build`, load its weights, and set it to evaluation mode."""
    contents = read_checkpoint(path)
    try:
        info = contents["info"]
        with torch.random.fork_rng(devices=[]):  # Loading must not change the caller's random numbers.
            model = build(info, Task(**contents["task"]), Routing(**info["routing"]))
        model.info, model.checkpoint = info, str(path)
        model.load_state_dict(contents["weights"])
        for name, plan in info.get("rerouted", {}).items():
            routing_holders(model)[name].routing = Routing(**plan)
    except (LookupError, TypeError, AttributeError, RuntimeError) as error:
        raise InputError(f"{path} does not fit the model that it describes ({error!r:.200})") from error
    return model.to(find_device(device)).eval()
