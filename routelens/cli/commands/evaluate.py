from typing import Any

import click

from routelens.cli.analysis_command import Request, shared_options
from routelens.cli.options import name_value_pairs
from routelens.errors import InputError


@click.command("evaluate")
@shared_options
@click.option("--router", help="Route with another router. uniform and random keep the router and replace its links.")
@click.option(
    "--router-option",
    multiple=True,
    callback=name_value_pairs,
    help="An option of the router, as NAME=VALUE. May be repeated.",
)
@click.option(
    "--links",
    type=click.Choice(["routed", "uniform", "random"]),
    help="Use the router's links, or uniform or random ones.",
)
@click.option(
    "--link-scale", type=click.FloatRange(0), help="Mean size of uniform or random links.", show_default="1 / outputs"
)
def command(
    router: str | None, router_option: dict[str, Any], links: str | None, link_scale: float | None, **values: Any
) -> None:
    """Measure accuracy, either as trained or with other routing, rotation or shift."""
    from routelens.models import capsule_layers, rerouted

    request = Request.of(**values)
    model, batches = request.subject.model, request.subject.batches
    asked = {"router": router, "links": links, "link_scale": link_scale, "options": router_option or None}
    used: dict[str, Any] = {}
    with rerouted(model, **{name: value for name, value in asked.items() if value is not None}):
        for plan in [layer.routing for layer in capsule_layers(model).values()][:1]:
            if link_scale is not None and plan.links == "routed":
                raise InputError("--link-scale needs --links uniform or --links random")
            used = {"router": plan.router, "links": plan.links, **plan.options}
            used |= {} if plan.link_scale is None else {"link_scale": plan.link_scale}
        results = request.analyze(["evaluate"])
    if batches and str(moves := batches.dataset.moves):
        used |= {"rotate": moves.rotate, "shift": moves.shift}
    results["evaluate"].table = results["evaluate"].table.assign(**used)
    request.output.publish(results)
