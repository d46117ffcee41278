"""Opening several models for one command. Imports torch: load it late."""

from pathlib import Path
from typing import Any

from torch import nn

from routelens.cli.subject import by_short_name, open_model
from routelens.user_code import names_code


def open_models(models: tuple[str, ...], device: str, seed: int, foreign: dict[str, Any]) -> dict[str, nn.Module]:
    """Open each model under a short name. If some are the user's own code, only those get the `foreign` options."""
    takers = [model for model in models if names_code(model)] or [model for model in models if not Path(model).exists()]
    return {
        name: open_model(model, device, seed, **(foreign if model in takers or not takers else {}))
        for name, model in by_short_name(models).items()
    }
