"""`score_routers`: how well routers find the true parents of planted votes."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import pandas as pd
import torch

from routelens.errors import InputError, unknown
from routelens.iterations import checked_counts
from routelens.kernels.switch import kernels
from routelens.routing.dispatch import run_untrained
from routelens.routing.parent_scores import mean_scores
from routelens.routing.plan import Routing
from routelens.routing.planted import TASKS, Planted, PlantedTask
from routelens.routing.router import ROUTERS
from routelens.routing.weights import needs_training, separate_draws
from routelens.user_code import blaming_plugins

REFERENCE = "true poses"
USUAL_COUNTS = (1, 2, 3, 5, 10, 20, 50)
INPUTS_PER_TASK = 2048


def score_routers(
    routers: str | Routing | Iterable[str | Routing] | None = None,
    *,
    tasks: str | Iterable[str] | Mapping[str, PlantedTask] | None = None,
    iters: int | str | Iterable[int] = USUAL_COUNTS,
    seed: int = 0,
) -> pd.DataFrame:
    """Score how well routers find the true parents of planted votes. Nothing is trained.

    - `routers`: names, or a `Routing` for a router with options. The default is every router.
    - `tasks`: names of built-in tasks, or a dict of your own `PlantedTask`s by name. The default is every built-in one.
    - `iters`: the iteration counts to score, such as `3`, `[1, 3, 10]` or `"1..10"`.
    - `seed`: the seed of the votes.

    Returns a table with a row for each router, task and count. The rows of `"true poses"` are the best that any router
    could do on average. A router whose weights need training runs with their initial values, and is marked `untrained`.
    """
    counts, plans = checked_counts(iters), _plans(routers)
    rows = []
    for task_name, task in _tasks(tasks).items():
        planted = task.draw(max(INPUTS_PER_TASK // task.inputs, 1), seed)
        for name, plan in plans.items():
            with blaming_plugins(f"the router {name} failed"):
                links = _links(replace(plan, iterations=counts[-1]), planted, seed)
            for count in counts:
                scores = mean_scores(links[count - 1], planted.parents)
                rows.append([name, task_name, count, *scores.values(), needs_training(plan.router)])
        scores = mean_scores(planted.reference, planted.parents)
        rows += [[REFERENCE, task_name, count, *scores.values(), False] for count in counts]
    return pd.DataFrame(rows, columns=["router", "task", "iterations", *scores, "untrained"])


def _links(plan: Routing, planted: Planted, seed: int) -> list[torch.Tensor]:
    """An input's pose is all its votes, end to end, so that each vote is a linear map of it, as in a layer."""
    # These votes are routed long before a kernel would have compiled.
    with torch.no_grad(), kernels(False), separate_draws(seed + 1):
        return run_untrained(plan, planted.votes.clone(), None, planted.votes.flatten(-2).clone()).links


def _plans(routers: str | Routing | Iterable[str | Routing] | None) -> dict[str, Routing]:
    listed = ["uniform", *ROUTERS] if routers is None else [routers] if isinstance(routers, str | Routing) else routers
    plans = {}
    for each in listed:
        if not isinstance(each, str | Routing):
            raise InputError(f"give each router by its registered name, or as a Routing, not {each!r}")
        plan = Routing(each) if isinstance(each, str) else each
        options = ", ".join(f"{name}={value}" for name, value in plan.options.items())
        name = plan.router if plan.links == "routed" else plan.links
        plans[f"{name} ({options})" if options else name] = plan
    return plans


def _tasks(tasks: str | Iterable[str] | Mapping[str, PlantedTask] | None) -> Mapping[str, PlantedTask]:
    if not isinstance(tasks, Mapping):
        names = list(TASKS) if tasks is None else [tasks] if isinstance(tasks, str) else list(tasks)
        for name in names:
            if name not in TASKS:
                raise unknown("task", name, TASKS)
        tasks = {name: TASKS[name] for name in names}
    if not tasks:
        raise InputError(f"no task was given; choose from: {', '.join(TASKS)}")
    return tasks
