"""What `check` returns."""

from dataclasses import dataclass

from routelens.capture.discover.source import Patch, Site


@dataclass(frozen=True)
class Finding:
    """One fault that `check` found. Print it to see all of it.

    - `kind`: the fault's short name, such as `"softmax-axis"`.
    - `layer`: the name of the routed layer.
    - `fault`, `evidence`, `fix`: what is wrong, how that shows, and what to do, each in words.
    - `patch`: the corrected line of code, where one line is enough, or else None.
    """

    kind: str
    layer: str
    site: Site
    fault: str
    evidence: str
    fix: str
    patch: Patch | None = None  # the fix as a line of code, where one line is enough

    @property
    def message(self) -> str:
        """The fault and its evidence."""
        return f"{self.fault} {self.evidence}"

    @property
    def source(self) -> str:
        """Where the fault is, as `file:line`. The file is given from the working folder, or else by name alone."""
        return str(self.site)

    @property
    def code(self) -> str:
        """The text of that line, if the file can be read."""
        return self.site.code

    def __str__(self) -> str:
        lines = [f"{self.kind} in {self.layer}: {self.fault}", f"{self.source}  {self.code}".strip()]
        patch = [f"  {self.patch.site}  {self.patch.code}"] if self.patch else []
        return "\n  ".join([*lines, f"Evidence: {self.evidence}", f"Fix: {self.fix}", *patch])


class Findings(list[Finding]):
    """A list of faults. `layers` describes what was checked, and `notes` has remarks that are not faults."""

    def __init__(self) -> None:
        super().__init__()
        self.layers: list[str] = []
        self.notes: list[str] = []
