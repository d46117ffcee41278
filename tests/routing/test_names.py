"""`iters` and `iterations` are one setting, and routing's objects print short."""

import dataclasses
import pickle

import pytest
import torch

import routelens
from routelens import InputError, Routing
from routelens.presets import requested
from routelens.settings import checked
from routelens.studies.study import read_study

WAYS = {
    "route": lambda **count: len(routelens.route(torch.randn(2, 5, 3, 4), **count).links),
    "Routing": lambda **count: Routing(**count).iterations,
    "changed": lambda **count: Routing(iterations=7).changed(**count).iters,
    "settings": lambda **count: checked(count)["iters"],
}


@pytest.mark.parametrize("way", WAYS)
def test_either_spelling_sets_the_count(way):
    count = WAYS[way]
    assert count(iters=5) == count(iterations=5) == count(iters=5, iterations=5) == 5
    with pytest.raises(InputError, match="same setting, but were given as 5 and 3"):
        count(iters=5, iterations=3)
    with pytest.raises(InputError, match="from 1 to"):
        count(iters=0)


def test_a_keyword_overrides_a_file_that_spells_it_otherwise(tmp_path):
    (tmp_path / "run.toml").write_text("iterations = 4")
    assert requested([], tmp_path / "run.toml", {})["iters"] == 4
    assert requested([], tmp_path / "run.toml", {"iters": 2})["iters"] == 2


def test_a_study_may_mix_the_spellings(tmp_path):
    (tmp_path / "study.toml").write_text("""
        data = "sample"
        settings = { iters = 2, quick = { iterations = 4 }, test = { iters = 6 } }
        models = { stated = { iterations = 5 }, plain = {} }
        tests = { long = { iterations = 9 } }
    """)
    cells = read_study(tmp_path / "study.toml").cells("quick")
    assert {cell.model: cell.settings["iters"] for cell in cells} == {"stated": 5, "plain": 4}
    assert all(cell.test == {"iters": 9} for cell in cells)


def test_a_plan_is_still_a_frozen_dataclass():
    plan = Routing("optim", iters=4, options={"inverse_temperature": 2.0})
    assert Routing(**dataclasses.asdict(plan)) == pickle.loads(pickle.dumps(plan)) == plan.changed() == plan
    assert dataclasses.replace(plan, iterations=2).iterations == 2
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.iterations = 2


def test_a_misspelt_change_is_refused_with_the_nearest_name():
    with pytest.raises(InputError, match="'linsk'; did you mean 'links'"):
        Routing().changed(linsk="uniform")
    with pytest.raises(InputError, match="give it as options="):
        Routing().changed(router="optim", inverse_temperature=2.0)


@pytest.mark.parametrize("batch", [2, 2048], ids=["loop", "kernel"])
def test_objects_print_shapes_and_not_values(batch):
    result = routelens.route(torch.randn(batch, 8, 4, 4))
    assert repr(result) == f"RoutingResult(iterations=3, votes=[{batch}, 8, 4, 4], outputs=[{batch}, 4, 4])"
    assert repr(result.votes) == f"Votes([{batch}, 8, 4, 4])"
    assert repr(result.parents[0]) == f"Parents(poses=[{batch}, 4, 4])"
    plan = Routing("em", detach_links=True, options={"beta_u": torch.zeros(500)})
    assert repr(plan) == "Routing('em', iterations=3, detach_links=True, options={'beta_u': Tensor[500]})"
