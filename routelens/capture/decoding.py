"""Drawing an image from class capsules, with the decoder that a model was trained with."""

import re
from collections.abc import Callable
from contextlib import suppress
from math import isqrt

from torch import Tensor, nn
from torch.nn.functional import one_hot

from routelens.capture.discover.recorder import tensors_in
from routelens.errors import NotApplicable
from routelens.models.parts import Decoder
from routelens.models.wrapping import named_modules

Decode = Callable[[Tensor, Tensor], Tensor]  # poses [batch, classes, dim] and the class to draw [batch], to images
HOW_TO_DECODE = "give decode=function(poses, classes), which returns the images"


def decoder_of(model: nn.Module) -> Decode:
    """A function that decodes with the first module whose name suggests a decoder.

    Sabour et al.'s decoder takes the poses in one row, with all but one class set to 0.
    """
    decoder = next((x for name, x in named_modules(model) if re.search("decod|recon", name, re.IGNORECASE)), None)
    if decoder is None:
        raise NotApplicable(
            f"the model has no decoder (a built-in one gets it from `train --decoder`); {HOW_TO_DECODE}"
        )
    if isinstance(decoder, Decoder):
        return decoder.reconstruct

    def decode(poses: Tensor, classes: Tensor) -> Tensor:
        chosen = one_hot(classes, poses.shape[1]).to(poses.dtype)
        masked = poses * chosen.unsqueeze(-1)
        for arguments in [masked.flatten(1)], [masked], [masked, chosen]:
            with suppress(Exception):
                return max(tensors_in(decoder(*arguments)), key=Tensor.numel)
        raise NotApplicable(f"the model's decoder does not take masked poses; {HOW_TO_DECODE}")

    return decode


def as_images(drawn: Tensor, like: Tensor) -> Tensor:
    """A decoder's flat output in the shape of the images `like`, or else as squares with as many channels."""
    if drawn.ndim == 4:
        return drawn
    values, channels = drawn[0].numel(), like.shape[1]
    if values == like[0].numel():
        return drawn.reshape(-1, *like.shape[1:])
    if values != channels * (side := isqrt(values // channels)) ** 2:
        raise NotApplicable(f"the decoder gives {values} values, which make no image; {HOW_TO_DECODE}")
    return drawn.reshape(-1, channels, side, side)
