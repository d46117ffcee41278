"""What a model with no classes puts out: a prediction for each token, or just some tensor."""

from typing import NamedTuple

import torch
from torch import Tensor

from routelens.capture.captured import CapturedBatch
from routelens.capture.discover.recorder import tensors_in
from routelens.capture.padding import DECODER_IDS, DECODER_MASK, with_decoder_mask
from routelens.capture.scores import named_logits
from routelens.data.batch import MASK
from routelens.errors import NotApplicable
from routelens.models.wrapping import unwrapped

NO_TARGET = -100


class ModelOutput(NamedTuple):
    values: Tensor  # [batch, ...]
    real: Tensor | None  # [batch, tokens]: false at padding, if the values have that axis
    are_logits: bool  # [batch, tokens, vocabulary]
    targets: Tensor | None  # [batch, tokens]: what those logits should predict, or NO_TARGET


def main_output(run: CapturedBatch) -> ModelOutput:
    """The part called `logits`, or else the first floats with a row for each example."""
    output, fields, labels = run.output, with_decoder_mask(run.data), run.data.labels
    named = named_logits(output)
    parts = tensors_in(output if named is None else named)
    values = next((each for each in parts if each.is_floating_point() and each.shape[:1] == (len(run),)), None)
    if values is None:
        raise NotApplicable("the model's output has no tensor of floats with a row for each example; see --scores")
    mask = fields.get(DECODER_MASK if DECODER_IDS in fields else MASK)
    real = mask != 0 if mask is not None and values.ndim > 2 and mask.shape == values.shape[:2] else None
    has_targets = labels is not None and labels.dtype != torch.bool and labels.shape == values.shape[:2]
    if values.ndim != 3 or not (has_targets or named is not None):
        return ModelOutput(values, real, False, None)

    inputs = [each for each in (run.data.tensor, *fields.values()) if isinstance(each, Tensor) and each is not mask]
    ids = fields.get("input_ids", inputs[0])
    targets = labels if has_targets else None
    # As in Hugging Face's models, labels that repeat the inputs stand for the next token.
    repeats = targets is not None and ids.shape == targets.shape and bool(((targets == ids) | (targets < 0)).all())
    if (_continues_text(run) or (repeats and DECODER_IDS not in fields)) and ids.shape == values.shape[:2]:
        targets = (ids if targets is None else targets).long()
        targets = targets if real is None else targets.masked_fill(~real, NO_TARGET)
        targets = torch.nn.functional.pad(targets[:, 1:], (0, 1), value=NO_TARGET)
    return ModelOutput(values, real, True, targets)


def _continues_text(run: CapturedBatch) -> bool:
    model = unwrapped(run.model.live().module)
    config = getattr(model, "config", None)
    return getattr(model, "can_generate", bool)() and not getattr(config, "is_encoder_decoder", False)
