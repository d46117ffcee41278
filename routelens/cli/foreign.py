"""`--model FILE.py:Class` and its options. Only this form runs someone's code. Imports torch: load it late."""

import logging
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import click
import torch
from torch import Tensor, nn

from routelens.capture.wrappers import Adapted
from routelens.cli.weights import load_weights
from routelens.data.transforms import fitted
from routelens.devices import making_tensors_on
from routelens.errors import InputError
from routelens.user_code import blaming, construct, find_name, names_code

log = logging.getLogger("routelens")


def open_foreign(
    model: str,
    device: torch.device,
    weights: Path | None = None,
    model_args: dict[str, Any] | None = None,
    input_size: int | None = None,
    input_mean: tuple[float, ...] = (),
    input_std: tuple[float, ...] = (),
    prepare: str | None = None,
    scores: str | None = None,
    iters_attr: str | None = None,
) -> nn.Module:
    built = construct(find_name(model), model, model_args or {})
    if weights:
        load_weights(built, weights)
    else:
        log.warning("No --weights were given, so %s has the weights that its constructor gave it", model)
    steps = partial(_prepared, input_size, input_mean, input_std, find_name(prepare) if prepare else None)
    arguments = ", ".join(f"{key}={value!r}" for key, value in (model_args or {}).items())
    name = f"{model}{f'({arguments})' if arguments else ''}, {weights or 'untrained'}"
    return _Guarded(built, steps, _score_picker(scores), iters_attr, name).to(device).eval()


def _score_picker(text: str | None) -> Any:
    if text is None or not names_code(text):
        return int(text) if text and text.removeprefix("-").isdecimal() else text
    return find_name(text)


def _prepared(
    size: int | None,
    mean: tuple[float, ...],
    std: tuple[float, ...],
    then: Callable[[Tensor], Any] | None,
    images: Tensor,
) -> Any:
    images = fitted(images, size, "resize") if size else images
    for option, values, apply in (("--input-mean", mean, torch.sub), ("--input-std", std, torch.div)):
        if len(values) > 1 and len(values) != images.shape[1]:
            raise InputError(f"{option} was given {len(values)} times for images of {images.shape[1]} channels")
        if values:
            images = apply(images, images.new_tensor(values).view(-1, *[1] * (images.ndim - 2)))
    return images if then is None else then(images)


class _Guarded(Adapted):
    """A user's model whose errors become one line of advice."""

    def forward(self, images: Any) -> Any:
        command = click.get_current_context(silent=True)
        shape = "--input-shape, " if command and "input_shape" in command.params else ""
        advice = f"if it needs another input, see {shape}--input-size and --prepare"
        if len(images) == 1:
            advice = "a bare squeeze() drops a batch of one, so try another --batch-size or --limit"
        device = next((weight.device for weight in self.parameters()), None)
        # The user's prints stay out of our tables.
        with (
            blaming(f"the model failed on a batch of shape {list(images.shape)}", advice),
            redirect_stdout(sys.stderr),
            making_tensors_on(device),
        ):
            return super().forward(images)
