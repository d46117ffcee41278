from pathlib import Path
from typing import Any

import click

from routelens.cli import options
from routelens.cli.output import Output


@click.command("score-routers")
@click.argument("names", nargs=-1)
@click.option(
    "--task",
    "tasks",
    multiple=True,
    show_default="all",
    help="A task, which is one way of making the votes. May be repeated.",
)
@click.option(
    "--router-option",
    multiple=True,
    metavar="NAME=VALUE",
    callback=options.name_value_pairs,
    help="An option of the routers that are named. May be repeated.",
)
@options.together(options.iters_option("1,2,3,5,10,20,50"), options.plugin_option, options.seed_option)
@options.output_options
def command(
    names: tuple[str, ...],
    tasks: tuple[str, ...],
    router_option: dict[str, Any],
    iters: list[int],
    seed: int,
    out: Path,
    as_json: bool,
    overwrite: bool,
) -> None:
    """Score routers on synthetic votes whose true parents are known. Nothing is trained.

    Without NAMES it scores every router, including those that a plugin registers.
    """
    from routelens.csv_files import write_csv
    from routelens.drawing import save_figure
    from routelens.routing import Routing
    from routelens.routing.score_figure import best_routers, overview, plot_router_scores
    from routelens.routing.scoring import score_routers

    if router_option and not names:
        raise click.UsageError("--router-option needs the name of the router that it is for")
    plans = [Routing(name, options=router_option) for name in names]
    output = Output.claimed(out, as_json, overwrite)
    table = score_routers(plans or None, tasks=tasks or None, iters=iters, seed=seed)
    with output.saving("router_scores") as folder:
        write_csv(table, folder / "router_scores.csv")
        save_figure(plot_router_scores(table), folder / "router_scores")
    output.show(
        table if as_json else overview(table),
        f"Means over the tasks ({table.task.nunique()}), which are sets of votes with known parents",
    )
    if len(plans) != 1:
        for router, won in best_routers(table).items():
            output.say(f"{router} has the best (lowest) Brier score on: {', '.join(won)}")
    output.done()
