# The public names. Type checkers and editors read this file, and `__init__.py` loads each name from it on first use.
from .analyses.agreement import (
    agreement as agreement,
    agreement_by_image as agreement_by_image,
    plot_agreement as plot_agreement,
    plot_agreement_history as plot_agreement_history,
)
from .analyses.analysis import (
    Analysis as Analysis,
    analysis_names as analysis_names,
    register_analysis as register_analysis,
)
from .analyses.arrangement import arrangement as arrangement, plot_arrangement as plot_arrangement
from .analyses.compositionality import (
    compositionality as compositionality,
    plot_compositionality as plot_compositionality,
)
from .analyses.entropy import entropy as entropy, plot_entropy as plot_entropy
from .analyses.evaluation import evaluate as evaluate
from .analyses.experts import experts as experts, plot_experts as plot_experts
from .analyses.interventions import (
    intervene as intervene,
    intervene_by_image as intervene_by_image,
    plot_interventions as plot_interventions,
)
from .analyses.mean_tree import mean_tree as mean_tree, plot_mean_tree as plot_mean_tree
from .analyses.measures import (
    measures as measures,
    plot_measures as plot_measures,
    steady_state_residual as steady_state_residual,
)
from .analyses.parse_tree import ParseTree as ParseTree, parse_tree as parse_tree, plot_parse_trees as plot_parse_trees
from .analyses.polarization import plot_polarization as plot_polarization, polarization as polarization
from .analyses.reconstructions import reconstruct as reconstruct
from .analyses.recovery import recovery as recovery
from .analyses.result import Result as Result, Results as Results
from .analyses.robustness import plot_robustness as plot_robustness, robustness as robustness
from .analyses.runner import analyze as analyze
from .analyses.slots import slots as slots
from .capture import (
    adapt as adapt,
    capture as capture,
    editing as editing,
    load_trace as load_trace,
    mark as mark,
    save_trace as save_trace,
)
from .capture.captured import CapturedBatch as CapturedBatch
from .capture.opening import record as record
from .capture.trace import LayerTrace as LayerTrace
from .checks import Finding as Finding, check as check
from .data.batches import Batches as Batches
from .data.sources import load_data as load_data
from .data.text import load_text as load_text
from .drawing import figure_style as figure_style, save_figure as save_figure
from .errors import InputError as InputError, JobError as JobError, NotApplicable as NotApplicable
from .models import (
    ConvCapsules as ConvCapsules,
    DenseCapsules as DenseCapsules,
    Task as Task,
    build as build,
    rerouted as rerouted,
)
from .models.checkpoint import save as save
from .parts.folder import swap_faces as swap_faces, swap_parts_in_folder as swap_parts_in_folder
from .parts.swap import swap_parts as swap_parts
from .report.build import build_report as build_report
from .routing import (
    Children as Children,
    Parents as Parents,
    Router as Router,
    Routing as Routing,
    RoutingResult as RoutingResult,
    register_router as register_router,
    route as route,
)
from .routing.maths import squash as squash
from .routing.planted import PlantedTask as PlantedTask
from .routing.score_figure import plot_router_scores as plot_router_scores
from .routing.scoring import score_routers as score_routers
from .studies.figure import plot_study as plot_study
from .studies.reproduce import reproduce as reproduce
from .studies.results import load_results as load_results
from .training.checkpoints import over_training as over_training
from .training.figure import plot_training as plot_training
from .training.monitor import Monitor as Monitor
from .training.own_model import load as load
from .training.train import train as train

__version__: str
