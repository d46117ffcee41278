"""From a study to the runs and measurements that it needs."""

from dataclasses import dataclass, field
from pathlib import Path

from routelens.data.catalogue import SOURCES
from routelens.data.sources import FoundData, find_data, is_named
from routelens.errors import InputError
from routelens.studies.metrics import FACE_METRICS, METRICS
from routelens.studies.runs import Measurement, Run, Runs, digest
from routelens.studies.study import Cell, Study
from routelens.training.setup import completed


@dataclass
class Plan:
    """One study at one scale."""

    study: Study
    scale: str
    data: FoundData
    missing: str = ""  # why its data cannot be had
    replaced: bool = False  # by --data
    rows: list[tuple[Cell, Run, Measurement]] = field(default_factory=list)

    @property
    def data_name(self) -> str:
        return self.data.title

    @property
    def folder_name(self) -> str:
        """Results on other data than the study's own do not replace those on it."""
        replaced = self.replaced and self.data_name != self.study.data
        return f"{self.study.name}-{self.scale}" + (f"-{self.data_name.replace(':', '-')}" if replaced else "")


@dataclass
class Planner:
    runs: Runs
    scale: str
    data: str | None = None  # replaces every study's own
    data_dir: Path | None = None
    dry: bool = False  # download and write nothing, and plan runs even where their data is missing
    swapped: Path | None = None  # the held-out faces, if they were swapped beforehand

    def plan(self, study: Study) -> Plan:
        cells = study.cells(self.scale)
        data, missing = self._find(self.data) if self.data else self._find(self._stand_in(study.data))
        if self.data and missing and not (self.dry and self.data in SOURCES):
            raise InputError(missing)
        others = {}
        for name in {cell.pretrain["data"] for cell in cells if cell.pretrain and "data" in cell.pretrain}:
            others[name], lacking = self._find(self._stand_in(name))
            missing = missing or lacking
        if FACE_METRICS & set(study.metrics) and data.format != "folder":
            missing = missing or f"{data.name or data.path} is not a folder of faces and other images"
        plan = Plan(study, self.scale, data, missing and f"{missing}. {study.get_data}".rstrip(". "), bool(self.data))
        if missing and not self.dry:
            return plan
        for cell in cells:
            swapped = self._swapped(cell, data) if FACE_METRICS & set(study.metrics) and not self.dry else None
            code = self.runs.measuring_code + (
                self.runs.router_code(cell.test["router"]) if "router" in cell.test else []
            )
            code += self.runs.plugin_code if set(study.metrics) - set(METRICS) else []
            measurement = Measurement(cell.test, study.metrics, "polarization" in study.figures, swapped, code)
            run = self.runs.add(cell, data, others.get((cell.pretrain or {}).get("data")), measurement)
            plan.rows.append((cell, run, measurement))
        return plan

    def _stand_in(self, name: str) -> str:
        """A smoke run needs no download."""
        return "sample" if self.scale == "smoke" and name in SOURCES else name

    def _find(self, name: str) -> tuple[FoundData, str]:
        """The data, or a placeholder and the reason. A relative path may also lie under `data_dir`."""
        named = is_named(name)
        path = self.data_dir / name if self.data_dir and (self.data_dir / name).exists() else Path(name)
        try:
            return find_data(name if named else path, self.data_dir, download=not self.dry), ""
        except InputError as error:
            reason = str(error) if named or path.exists() else f"there is no data set named {name}, nor such a path"
            return FoundData(path, "missing", name if named else None), reason

    def _swapped(self, cell: Cell, data: FoundData) -> Path:
        from routelens.studies.faces import swap_held_out_faces  # late: only face studies need an image decoder

        if self.swapped:
            return self.swapped
        settings = completed(cell.settings, data)
        name = f"faces-{digest([self.runs.data_digest(data), settings.validation, *self.runs.measuring_code])}"
        return swap_held_out_faces(data, settings, self.runs.folder / name)
