"""One training step. Nothing in it reads a value back from the device."""

import logging
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import update_bn

from routelens.data.batches import TrainingBatches
from routelens.data.transforms import Augmentation
from routelens.devices import uses_bfloat16, why_not_compiled
from routelens.models import Network
from routelens.routing import RoutingResult
from routelens.routing.history import keeping_last_steps
from routelens.routing.traced import long_run
from routelens.routing.weights import refuse_outside_weights
from routelens.training.losses import accuracy, total_loss
from routelens.training.process_group import ProcessGroup
from routelens.training.schedules import Schedule
from routelens.training.setup import routing_of

log = logging.getLogger("routelens")
COMPILE_FROM = 5000  # steps; a shorter run would not earn back a compilation of a minute or two
LONG_RUN_FROM = 100  # steps, after which small layers get kernels too. A resumed run changes over at the same step.
NORM_IMAGES = 256  # training images for the statistics of batch norm; more did not change the accuracy


class Stepper:
    def __init__(self, model: Network, batches: TrainingBatches, schedule: Schedule, processes: ProcessGroup) -> None:
        self.model, self.batches, self.schedule, self.processes = model, batches, schedule, processes
        self.settings = settings = schedule.settings
        self.augment = Augmentation(settings.flip, settings.shift, settings.rotate, settings.jitter)
        self.clip = routing_of(settings).router_class.gradient_clip if settings.clip is None else settings.clip
        self.parameters = list(model.parameters())

        kind = partial(torch.optim.SGD, momentum=settings.momentum) if settings.optimizer == "sgd" else torch.optim.Adam
        self.optimizer = kind(self.parameters, lr=settings.lr, weight_decay=settings.weight_decay, fused=True)

        on_gpu = processes.device.type == "cuda"
        self.bfloat16 = uses_bfloat16(settings.precision, processes.device)
        self.forward: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]] = self._loss_and_accuracy
        wanted = settings.compile == "on" or (settings.compile == "auto" and on_gpu and schedule.steps >= COMPILE_FROM)
        self.eager_on_cpu = processes.device.type == "cpu" and not wanted
        if wanted and (reason := why_not_compiled(processes.device)):
            log.warning("Training without compiling, which fails on this machine: %s", reason)
        elif wanted:
            # "reduce-overhead" records the forward and backward passes as CUDA graphs.
            self.forward = torch.compile(self.forward, mode="reduce-overhead" if on_gpu else None, dynamic=False)

    def gradients(self, step: int) -> Tensor:
        """Set the gradients of `step`'s batch. Returns its loss, its accuracy and the gradient's norm."""
        self.optimizer.zero_grad()
        with long_run(self.eager_on_cpu and step >= LONG_RUN_FROM):
            loss, right = self.forward(*self._inputs(step, self.processes.share(self.settings.batch_size)))
        if step == 0:
            refuse_outside_weights(loss, self.model)
        loss.backward()
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        statistics = torch.stack([loss.detach(), right])
        self.processes.average([statistics, *gradients])
        norm = nn.utils.get_total_norm(gradients)
        if self.clip:
            # A norm that is not finite would spread NaN to every layer, and hide where it began.
            nn.utils.clip_grads_with_norm_(self.parameters, self.clip, norm.nan_to_num(0.0, 0.0))
        return torch.cat([statistics, norm[None]])

    def update(self, step: int) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = self.schedule.learning_rate(step)
        self.optimizer.step()

    def refit_norms(self) -> None:
        """Measure the batch norms' statistics afresh. Their running means lag behind weights that still move.

        Training never reads these statistics, so this changes no later step.
        """
        share = self.processes.share(self.settings.batch_size)
        count = min(-(-NORM_IMAGES // (share.stop - share.start)), self.batches.steps_per_epoch)
        with keeping_last_steps(1), torch.autocast(self.processes.device.type, torch.bfloat16, enabled=self.bfloat16):
            update_bn((self._inputs(step, share) for step in range(count)), self.model)

    def first_fault(self, step: int) -> str:
        """Where a value that is not finite first appears in `step`, whose gradients have just been set."""
        faults = []

        def look(name: str, module: nn.Module, inputs: object, output: object) -> None:
            value = output.outputs if isinstance(output, RoutingResult) else output
            if isinstance(value, Tensor) and not value.isfinite().all():
                faults.append(f"the output of layer {name!r}")

        hooks = [module.register_forward_hook(partial(look, name)) for name, module in self.model.named_modules()]
        with torch.no_grad():
            loss, _ = self._loss_and_accuracy(*self._inputs(step, slice(None)))
        for hook in hooks:
            hook.remove()
        if not loss.isfinite():
            faults.append("the loss")
        # The backward pass reaches the last layer first.
        for name, parameter in reversed(list(self.model.named_parameters())):
            if parameter.grad is not None and not parameter.grad.norm().isfinite():
                faults.append(f"the gradient of layer {name.rpartition('.')[0]!r}")
        return faults[0] if faults else "the norm of the gradient"

    def _inputs(self, step: int, share: slice) -> tuple[Tensor, Tensor, Tensor]:
        # Random links are drawn from torch's own generator. Seeding it here leaves no state to save.
        # `torch.manual_seed` would also note the seed for every absent kind of device, at a millisecond a step.
        seed = torch.default_generator.manual_seed if self.processes.device.type == "cpu" else torch.manual_seed
        seed(hash((self.settings.seed, step, self.processes.rank)))
        images, labels, draws = self.batches.at(step, share)
        weight = torch.full((), self.schedule.entropy_weight(step), device=images.device)
        task = self.model.task
        return self.augment(images, draws, task.size, task.fit) if task.inputs == "images" else images, labels, weight

    def _loss_and_accuracy(self, images: Tensor, labels: Tensor, entropy_weight: Tensor) -> tuple[Tensor, Tensor]:
        with torch.autocast(images.device.type, torch.bfloat16, enabled=self.bfloat16):
            outcome = self.model.run(images, labels)
        loss = total_loss(self.settings, outcome, labels, self.model.scores_are_lengths, entropy_weight)
        return loss, accuracy(outcome.scores, labels, self.model.scores_are_lengths)
