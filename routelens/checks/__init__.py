"""Finding the faults that routing code is prone to."""

from typing import Any

import torch
from torch import Tensor

from routelens.capture.calling import as_positional
from routelens.capture.opening import Model, adapter_for
from routelens.checks.activity import dead_capsules, ignored_activations, no_routing
from routelens.checks.axes import softmax_axis, squash_axis
from routelens.checks.finding import Finding, Findings
from routelens.checks.gates import cannot_learn, collapsed
from routelens.checks.isolation import batch_leak, carried_state
from routelens.checks.notes import describe_layer, notes
from routelens.checks.numerics import not_finite
from routelens.checks.prober import Prober, TrialFailed
from routelens.errors import InputError

__all__ = ["Finding", "Findings", "check"]

CHECKS = (
    softmax_axis,
    batch_leak,
    carried_state,
    squash_axis,
    not_finite,
    ignored_activations,
    no_routing,
    dead_capsules,
    cannot_learn,
    collapsed,
)


def check(model: Model, images: Any, *more_inputs: Tensor) -> Findings:
    """Look for faults in a model's routing code, such as a softmax over the wrong axis or a leak between examples.

    - `model`: any `nn.Module` that routes, trained or not. It and the random generators are left as they were.
    - `images`: one batch of inputs, or batches of which the first is used.
    - `more_inputs`: further arguments of the model, each a tensor with a row for each example.

    Returns a list of `Finding`, which is empty if no fault was found. The list's attribute `layers` describes the
    layers that were checked, and `notes` has remarks that are not faults.
    """
    live = adapter_for(model).live()
    module, (first, *others) = as_positional(live.module, next(live.batches(images)), live.unused_keys)
    more_inputs = (*others, *more_inputs)
    if not first.isfinite().all():
        raise InputError("the inputs hold NaN or infinity")
    if any(not isinstance(each, Tensor) or each.shape[:1] != first.shape[:1] for each in more_inputs):
        raise InputError("each further input must be a tensor with a row for each example; or use routelens.adapt")
    findings = Findings()
    with torch.inference_mode(False):
        # A single example is doubled, since a leak between examples needs two to show.
        inputs = tuple(torch.cat([each.detach()] * (1 + (len(first) == 1))) for each in (first, *more_inputs))
        prober = Prober(module, tuple(each.to(first.device) for each in inputs))
        for each in CHECKS:
            try:
                findings.extend(each(prober))
            except TrialFailed as reason:
                findings.notes.append(f"The check for {each.__name__.replace('_', '-')} was cut short: {reason}.")
    findings.layers = [describe_layer(prober.plain, name) for name in prober.plain.trace]
    findings.notes += notes(prober, findings)
    return findings
