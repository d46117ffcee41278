"""Where settings come from: presets, a TOML file, and flags or keywords, each overriding the last."""

import tomllib
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from routelens.errors import InputError, unknown
from routelens.settings import checked

PRESETS_FILE = Path(__file__).with_name("presets.toml")


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text, as TOML must be; save it as UTF-8") from error
    except tomllib.TOMLDecodeError as error:
        advice = "; write a Windows path in 'single quotes'" * ("Unescaped" in str(error) or "hex" in str(error))
        raise InputError(f"{path} is not valid TOML: {error}{advice}") from error


@cache
def _presets() -> dict[str, Any]:
    return read_toml(PRESETS_FILE)


def requested(
    presets: str | Iterable[str],
    config: Path | None,
    overrides: Mapping[str, Any],
    beneath: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """What the user asked for: presets in order, then the TOML file, then flags or keywords."""
    from_file = read_toml(config) if config else {}
    known = _presets()
    layers = []
    for names in (from_file.pop("preset", []), presets):
        for name in names if isinstance(names, list | tuple) else [names]:
            if not isinstance(name, str) or name not in known:
                raise unknown("preset", name, known)
            layers.append(known[name])
    merged = dict(beneath or {})
    for layer in map(checked, [*layers, from_file, overrides]):
        if "epochs" in layer:
            merged.pop("steps", None)
        if "lr_schedule" not in layer and layer.keys() & {"lr_decay", "lr_drops"}:
            layer["lr_schedule"] = "steps"
        merged |= layer | {key: merged.get(key, {}) | layer.get(key, {}) for key in ("router_option", "model_arg")}
    return merged
