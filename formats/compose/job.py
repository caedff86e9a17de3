"""The job that a service becomes, while it is being put together."""

import re
from collections.abc import Collection
from itertools import count
from typing import Any

from ...schemas.errors import BadInput
from ...schemas.job import JobSpec
from ...schemas.mistakes import Location, Mistakes, describe
from ...schemas.units import MAX_NAME_LENGTH
from ..documents import parse_job
from ..documents.validation import validate
from .nodes import Node, Notes

_FIRST_FIELDS = (
    *("kind", "name", "entitlement", "labels", "type", "count", "after", "image", "command"),
    *("args", "user", "workdir", "network", "hostname", "aliases", "ports", "env", "secrets"),
)
# Without one of these the job would run something else, so an invalid one ends the import.
_ESSENTIAL = ("kind", "name", "entitlement", "image", "command", "args")


def slug(text: str, taken: Collection[str] = ()) -> str:
    """The closest valid name that is not taken."""
    name = re.sub("[^a-z0-9]+", "-", text.lower()).strip("-") or "unnamed"
    endings = (f"-{number}" if number > 1 else "" for number in count(1))
    names = (name[: MAX_NAME_LENGTH - len(ending)].rstrip("-") + ending for ending in endings)
    return next(each for each in names if each not in taken)


class Project:
    def __init__(self, root: Node, notes: Notes, prefix: str, entitlement: str | None) -> None:
        self.root, self.notes, self.entitlement = root, notes, entitlement
        self._prefix = f"{prefix}-" if prefix else ""
        # By the name of the service.
        self.jobs: dict[str, Job] = {}
        self._names: dict[str, dict[str, str]] = {}

    def add_job(self, name: str, service: Node) -> None:
        self.jobs[name] = Job(self, name, service)

    def name_of(self, section: str, key: str) -> str:
        """The name here of a service or a secret. One that is valid already keeps its spelling."""
        if section not in self._names:
            names = self._names[section] = {}
            for each in sorted(self.root[section].entries(), key=lambda each: slug(each) != each):
                names[each] = slug(self._prefix + each, set(names.values()))
        return self._names[section][key]

    def declaration(self, section: str, key: str, used_by: Node) -> Node:
        if key not in self.root[section].entries():
            used_by.fail(f"{key} is not declared under the top-level {section}")
        return self.root[section][key]


class Job:
    def __init__(self, project: Project, service_name: str, service: Node) -> None:
        self.project, self.notes = project, project.notes
        self.service_name, self.service = service_name, service
        self.name = project.name_of("services", service_name)
        self.fields: dict[str, Any] = {"kind": "job", "name": self.name}
        # Another job, if this service has become a sidecar of it.
        self.runs_in = self
        # The source and the node of each mount that has become a volume.
        self.volume_mounts: list[tuple[str, Node]] = []
        self._origins: dict[Location, Node] = {}
        if project.entitlement:
            self.fields["entitlement"] = project.entitlement

    def set(self, field: tuple[str, ...], value: Any, origin: Node) -> None:
        """Sets a field, and remembers the Compose key that it comes from."""
        section = self.fields
        for key in field[:-1]:
            section = section.setdefault(key, {})
        section[field[-1]] = value
        self._origins[field] = origin

    def copy(self, field: tuple[str, ...], origin: Node) -> None:
        if text := origin.text():
            self.set(field, text, origin)

    def finish(self) -> dict[str, Any]:
        """Leaves out, and reports, each field that a job may not have. So the result is valid."""
        while True:
            try:
                validate(self.fields, JobSpec)
                parse_job(self.fields)
            except Mistakes as mistakes:
                self._leave_out(*mistakes.found[0])
            except BadInput as error:
                self.service.fail(str(error))
            else:
                order = {name: rank for rank, name in enumerate(_FIRST_FIELDS)} | {"files": 99}
                names = sorted(self.fields, key=lambda name: order.get(name, len(_FIRST_FIELDS)))
                return {name: self.fields[name] for name in names if self.fields[name] != {}}

    def _leave_out(self, location: Location, cause: str) -> None:
        around = [each for each in self._origins if each == location[: len(each)]]
        # If a whole section is refused, as for having too many entries, its last entry goes.
        inside = [each for each in self._origins if location and location == each[: len(location)]]
        field = max(around, key=len) if around else inside[-1] if inside else ()
        origin = self._origins.pop(field, self.service)
        if not field or field[0] in _ESSENTIAL:
            origin.fail(f"cannot become a job: {describe((location, cause))}")
        section = self.fields
        for key in field[:-1]:
            section = section[str(key)]
        del section[str(field[-1])]
        self._origins = {k: v for k, v in self._origins.items() if k[: len(field)] != field}
        self.notes.drop(origin, f"in a job, {describe((location, cause))}")
