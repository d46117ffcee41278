"""What `check` returns."""

from dataclasses import dataclass

from routelens.capture.discover.source import Patch, Site


@dataclass(frozen=True)
class Finding:
    kind: str
    layer: str
    site: Site
    fault: str
    evidence: str
    fix: str
    patch: Patch | None = None  # the fix as a line of code, where one line is enough

    @property
    def message(self) -> str:
        return f"{self.fault} {self.evidence}"

    @property
    def source(self) -> str:
        """file:line"""
        return str(self.site)

    @property
    def code(self) -> str:
        """That line's text, where the file can be read."""
        return self.site.code

    def __str__(self) -> str:
        lines = [f"{self.kind} in {self.layer}: {self.fault}", f"{self.source}  {self.code}".strip()]
        patch = [f"  {self.patch.site}  {self.patch.code}"] if self.patch else []
        return "\n  ".join([*lines, f"Evidence: {self.evidence}", f"Fix: {self.fix}", *patch])


class Findings(list[Finding]):
    """The faults. `layers` says what was checked, and `notes` what is worth knowing but is no fault."""

    def __init__(self) -> None:
        super().__init__()
        self.layers: list[str] = []
        self.notes: list[str] = []
