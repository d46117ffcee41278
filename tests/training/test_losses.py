from math import log

import pytest
import torch
from pytest import approx

from routelens import route
from routelens.models.network import NetworkOutput
from routelens.settings import Settings
from routelens.training.losses import margin, task_loss, total_loss
from routelens.training.schedules import Schedule

LABEL = torch.tensor([0])


def test_margin():
    assert margin(torch.tensor([[0.5, 0.3, 0.05]]), LABEL).item() == approx(0.4**2 + 0.5 * 0.2**2)


def test_p1s_faulty_margin_is_least_at_0_633():
    p = torch.linspace(0.5, 0.9, 401)
    losses = [task_loss("p1-cnn-margin", torch.stack([x, 1 - x]).log()[None], LABEL, False) for x in p]
    assert p[torch.stack(losses).argmin()].item() == approx(0.633, abs=1e-3)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, 0.6 * log(2) + 0.4 * 2),
        ({"entropy_mix": "add"}, log(2) + 0.4 * 2),
        ({"entropy_reduction": "sum"}, 0.6 * log(2) + 0.4 * 2 * 3),
    ],
)
def test_two_uniform_layers_have_entropy_two(settings, expected):
    uniform = route(torch.randn(3, 4, 5, 2), "uniform")
    outcome = NetworkOutput(torch.zeros(3, 2), {"a": uniform, "b": uniform})
    settings = Settings(entropy_weight=0.4, batch_size=3, **settings)
    assert total_loss(settings, outcome, LABEL.expand(3), False, torch.tensor(0.4)).item() == approx(expected)


def test_p1s_ramp():
    ramp = Schedule(Settings(entropy_weight=0.8, entropy_schedule="staircase", epochs=50), 10)
    assert [ramp.entropy_weight(step) for step in (0, 9, 10, 499)] == approx([0, 0, 0.8 / 49, 0.8])
    cut_short = Schedule(Settings(entropy_weight=0.8, entropy_schedule="staircase", epochs=200, ramp_epochs=300), 10)
    assert cut_short.entropy_weight(1999) == approx(0.8 * 199 / 299)


@pytest.mark.parametrize("schedule", ["ramp", "staircase"])
def test_the_weight_rises_within_a_single_epoch(schedule):
    ramp = Schedule(Settings(entropy_weight=0.4, entropy_schedule=schedule, epochs=1, plain_share=0), 5)
    assert [ramp.entropy_weight(step) for step in range(5)] == approx([0, 0.1, 0.2, 0.3, 0.4])


def test_learning_rates():
    p2 = Schedule(Settings(lr=0.1, lr_schedule="steps", lr_drops=[16, 32]), 10)
    assert [p2.learning_rate(step) for step in (159, 160, 320)] == approx([0.1, 0.01, 0.001])
    assert Schedule(Settings(lr=1, lr_schedule="steps", lr_decay=0.95), 10).learning_rate(25) == approx(0.95**2)
    cosine = Schedule(Settings(lr=1, steps=1000), 10)
    assert [cosine.learning_rate(step) for step in (0, 500, 999)] == approx([0.02, 0.5, 0], abs=1e-5)


def test_by_default_the_ramp_starts_after_plain_steps():
    ramp = Schedule(Settings(entropy_weight=0.8, steps=2000), 40)
    assert [ramp.entropy_weight(step) for step in (0, 799, 800, 1400, 1999)] == approx([0, 0, 0, 0.4, 0.8], abs=1e-3)
    assert Schedule(Settings(entropy_weight=0.8, steps=2000, ramp_epochs=5), 40).entropy_weight(999) == 0.8
