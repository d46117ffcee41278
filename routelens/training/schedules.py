"""The learning rate and the entropy weight, as functions of the step."""

import math
from dataclasses import dataclass

from routelens.settings import Settings

WARM_UP = 0.05  # share of a cosine run


@dataclass(frozen=True)
class Schedule:
    settings: Settings
    steps_per_epoch: int

    @property
    def steps(self) -> int:
        return self.settings.steps or self.settings.epochs * self.steps_per_epoch

    def learning_rate(self, step: int) -> float:
        settings, epoch = self.settings, step // self.steps_per_epoch
        if settings.lr_schedule == "steps":
            drops = sum(epoch >= drop for drop in settings.lr_drops)
            return settings.lr * settings.lr_decay**epoch * 0.1**drops
        warmth = min(1.0, (step + 1) / (WARM_UP * self.steps))
        return settings.lr * warmth * (1 + math.cos(math.pi * step / self.steps)) / 2

    def entropy_weight(self, step: int) -> float:
        settings = self.settings
        if settings.entropy_schedule == "constant":
            return settings.entropy_weight
        # Links that sharpen before the model has learned anything can keep it from ever learning.
        plain = int(settings.plain_share * self.steps) if settings.entropy_schedule == "ramp" else 0
        length = settings.ramp_epochs * self.steps_per_epoch if settings.ramp_epochs else self.steps - plain
        by_epoch = settings.entropy_schedule == "staircase" and length > self.steps_per_epoch  # one stair never rises
        stage = self.steps_per_epoch if by_epoch else 1
        stages = math.ceil(length / stage)
        return settings.entropy_weight * min(1.0, max(step - plain, 0) // stage / max(stages - 1, 1))
