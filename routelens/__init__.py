"""See what routing does inside a capsule network."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Public names by module. They load on first use, so that `routelens --help` does not wait for torch.
_PUBLIC = {
    "errors": ["InputError", "JobError"],
    "routing": ["route", "Routing", "RoutingResult", "Router", "Children", "Parents", "register_router"],
    "routing.maths": ["squash"],
    "models": ["build", "Task", "DenseCapsules", "ConvCapsules", "rerouted"],
    "models.checkpoint": ["load", "save"],
    "data.sources": ["load_data"],
    "data.batches": ["Batches"],
    "training.train": ["train"],
    "tracing": ["capture", "editing", "mark", "adapt", "save_trace", "load_trace"],
    "analysis.passes": ["record"],
    "checks": ["check", "Finding"],
    "analysis.evaluation": ["evaluate"],
    "analysis.polarization": ["polarization"],
    "analysis.entropy": ["entropy"],
    "analysis.agreement": ["agreement", "agreement_by_image"],
    "analysis.interventions": ["intervene", "intervene_by_image"],
    "analysis.measures": ["measures", "mean_tree"],
    "analysis.parse_tree": ["parse_tree"],
    "metrics.steady_state": ["steady_state_residual"],
    "report.build": ["build_report"],
    "analysis.compositionality": ["compositionality"],
    "faces.folder": ["swap_faces"],
    "faces.swap": ["swap_parts"],
    "results.folder": ["load_results"],
    "plots.style": ["figure_style", "save_figure"],
    "plots.polarization": ["plot_polarization"],
    "plots.entropy": ["plot_entropy"],
    "plots.agreement": ["plot_agreement", "plot_agreement_history"],
    "plots.interventions": ["plot_interventions"],
    "plots.measures": ["plot_measures"],
    "plots.compositionality": ["plot_compositionality"],
    "plots.parse_tree": ["plot_parse_trees", "plot_mean_tree"],
    "plots.study": ["plot_study"],
}
_MODULE_OF = {name: module for module, names in _PUBLIC.items() for name in names}
__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'routelens' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"routelens.{_MODULE_OF[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
