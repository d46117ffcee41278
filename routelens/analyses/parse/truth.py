"""Which routed layer each of a batch's true parents belong to."""

import torch
from torch import Tensor

from routelens.capture.captured import CapturedBatch
from routelens.capture.trace import LayerTrace
from routelens.data.batch import PARENTS
from routelens.errors import InputError, NotApplicable


def true_parents(batch: CapturedBatch) -> dict[str, Tensor]:
    """By layer, [batch, *positions, inputs]. `parents/LAYER` is for that layer, and `parents` for any other it fits.

    A layer that knows where its inputs lie also takes a map of the image, [batch, rows, columns].
    """
    fields, found = batch.data.fields, {}
    given = {key: _whole_numbers(key, values) for key, values in fields.items() if key.partition("/")[0] == PARENTS}
    if not given:
        raise NotApplicable(
            "the data has no true parents: give data that does, such as scenes, or dicts with 'parents'"
        )
    for name, layer in batch.trace.items():
        key = f"{PARENTS}/{name}" if f"{PARENTS}/{name}" in given else PARENTS
        if key in given and (is_map(given[key], layer) or _fits(given[key], layer)):
            found[name] = given[key] if is_map(given[key], layer) else given[key].reshape(layer.links[-1].shape[:-1])
            outputs = layer.links[-1].shape[-1]
            if layer.kind != "slots" and (highest := int(found[name].max())) >= outputs:
                raise NotApplicable(f"{key} names the output {highest}, but layer {name!r} has only 0..{outputs - 1}")
        elif key != PARENTS:
            raise _misfit(key, given[key], {name: layer})
    if not found and PARENTS in given:
        raise _misfit(PARENTS, given[PARENTS], batch.trace)
    if not found:
        layers = ", ".join(batch.trace)
        raise NotApplicable(f"there is no routed layer {next(iter(given)).partition('/')[2]!r}, only: {layers}")
    return found


def is_map(parents: Tensor, layer: LayerTrace) -> bool:
    return layer.places is not None and parents.ndim == 3 and min(parents.shape[1:]) > 1


def links_of_pixels(layer: LayerTrace, rows: int, columns: int) -> Tensor:
    """[batch, pixels, outputs]. Each pixel takes the links of the nearest input, so a part that was missed counts."""
    assert layer.places is not None
    pixels = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).float()
    places = layer.places.cpu().float() * torch.tensor([rows, columns]) - 0.5
    # Rounding makes inputs that are equally near tie exactly, on any processor.
    distances = torch.cdist(pixels.unsqueeze(0), (8 * places).round() / 8, compute_mode="donot_use_mm_for_euclid_dist")
    return layer.links[-1].cpu().take_along_dim(distances.argmin(-1, keepdim=True), 1)


def _whole_numbers(key: str, values: object) -> Tensor:
    if not isinstance(values, Tensor) or values.dtype == torch.bool or (values != values.long()).any():
        raise InputError(f"{key} must be a tensor of whole numbers: each input's true output, or -1 for none")
    return values.long()


def _fits(parents: Tensor, layer: LayerTrace) -> bool:
    """A grid of inputs may be flat on one side and not on the other."""
    shape = layer.links[-1].shape[:-1]
    is_flat = 2 in (parents.ndim, len(shape)) and parents.shape[:1] == shape[:1] and parents.numel() == shape.numel()
    return parents.shape == shape or is_flat


def _misfit(key: str, parents: Tensor, layers: dict[str, LayerTrace]) -> NotApplicable:
    wanted = " or ".join(f"{list(layer.links[-1].shape[:-1])} for layer {name!r}" for name, layer in layers.items())
    return NotApplicable(f"{key} has shape {list(parents.shape)}, but needs one value for each input: {wanted}")
