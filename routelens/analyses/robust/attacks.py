"""FGSM (Goodfellow, Shlens and Szegedy, 2015) and PGD (Madry et al., 2018), within a bound on every input value."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from routelens.analyses.robust.changes import bounds
from routelens.capture.captured import CapturedBatch
from routelens.errors import NotApplicable

PGD_PATH = 2.5  # PGD's steps add up to this many radii, so that it can cross its ball.


def attacked(
    run: Callable[[Tensor], CapturedBatch], inputs: Tensor, radii: Sequence[float], steps: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """For each of the growing `radii`, yield the attacked inputs and which examples have withstood every attack.

    One step is FGSM. With more steps, FGSM is tried first and then PGD. An input that has fooled the model is kept,
    since it lies in every larger ball too. So neither a larger radius nor PGD can report a higher accuracy.
    """

    def look(inputs: Tensor, uphill: bool = True) -> tuple[Tensor, Tensor]:
        inputs = inputs.detach().requires_grad_(uphill)
        result = run(inputs)
        return _uphill(result, inputs) if uphill else inputs, torch.from_numpy(result.correct).to(inputs.device)

    low, high = bounds(inputs)
    worst, (first_way, withstood) = inputs, look(inputs)
    for radius in radii:
        for count in sorted({1, steps}):
            tried, way, size = inputs, first_way, radius * min(PGD_PATH / count, 1)
            for step in range(count):
                if not withstood.any():  # no further step could change the result
                    break
                tried = (tried + size * way).clamp(inputs - radius, inputs + radius).clamp(low, high)
                way, right = look(tried, uphill=step + 1 < count)
                worst = torch.where(withstood.view(-1, *[1] * (inputs.ndim - 1)), tried, worst)
                withstood = withstood & right
        yield worst, withstood


@torch.enable_grad()
def _uphill(result: CapturedBatch, inputs: Tensor) -> Tensor:
    loss = result.cross_entropy()
    gradient = torch.autograd.grad(loss, inputs, allow_unused=True)[0] if loss.requires_grad else None
    if gradient is None:
        raise NotApplicable("no gradient reaches the model's input, so it cannot be attacked; leave out fgsm and pgd")
    if not gradient.isfinite().all():
        result.model.note("Some gradients of the input are NaN, so the attacks are too weak; run `routelens check`.")
    return gradient.nan_to_num().sign()
