"""Recording the links of a model as it runs: ours through hooks, anyone else's from how its data flows."""

from routelens.capture.discover.marker import mark
from routelens.capture.hooks import capture, editing
from routelens.capture.recording import Recording, load_trace, save_trace
from routelens.capture.trace import LayerTrace, Trace
from routelens.capture.wrappers import adapt

__all__ = ["LayerTrace", "Recording", "Trace", "adapt", "capture", "editing", "load_trace", "mark", "save_trace"]
