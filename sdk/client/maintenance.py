"""Maintenances, and draining and retiring hosts."""

from collections.abc import Iterable, Iterator, Sequence

from ...schemas.views.common import Deleted
from ...schemas.views.hosts import HostStatus
from ...schemas.views.maintenance import MaintenanceApplied, MaintenanceStatus, MaintenanceView
from .documents import AnyDocument, as_json
from .transport import Resource, segment


class Maintenances(Resource):
    def list(
        self, *, open_only: bool = False, prefix: str | None = None, limit: int | None = None
    ) -> Iterator[MaintenanceView]:
        return self._api.pages(
            MaintenanceView, "/maintenances", limit, open_only=open_only, prefix=prefix
        )

    def status(self, name: str) -> MaintenanceStatus:
        return self._api.get(MaintenanceStatus, f"/maintenances/{segment(name)}")

    def apply(self, spec: AnyDocument) -> MaintenanceApplied:
        return self._api.post(MaintenanceApplied, "/maintenances", as_json(spec))

    def delete(self, name: str) -> Deleted:
        return self._api.call(Deleted, "DELETE", f"/maintenances/{segment(name)}")

    def cancel(self, name: str) -> MaintenanceStatus:
        return self._command(name, "cancel")

    def pause(self, name: str) -> MaintenanceStatus:
        return self._command(name, "pause")

    def resume(self, name: str) -> MaintenanceStatus:
        return self._command(name, "resume")

    def extend(
        self, name: str, *, deadline: str | None = None, duration: str | None = None
    ) -> MaintenanceStatus:
        """`deadline` is a time, a duration to add to the current deadline, or `none`."""
        return self._command(name, "extend", {"deadline": deadline, "duration": duration})

    def done(self, name: str, hosts: Iterable[str] = ()) -> MaintenanceStatus:
        """Returns these hosts to service. The default is all hosts that wait for a person."""
        return self._command(name, "done", {"hosts": [*hosts]})

    def _command(self, name: str, verb: str, body: object = None) -> MaintenanceStatus:
        return self._api.post(MaintenanceStatus, f"/maintenances/{segment(name)}/{verb}", body)

    def drain(
        self, hosts: Iterable[str], *, deadline: str | None = None, impact: str = "runtime_state"
    ) -> MaintenanceStatus:
        """`deadline` is a time, or a duration from now."""
        body = {"hosts": [*hosts], "deadline": deadline, "impact": impact}
        return self._api.post(MaintenanceStatus, "/drain", body)

    def undrain(self, hosts: Iterable[str]) -> Sequence[HostStatus]:
        statuses, _ = self._api.json("POST", "/undrain", {"hosts": [*hosts]}, {})
        return [HostStatus.model_validate(each) for each in statuses]

    def retire(self, host: str) -> HostStatus:
        return self._api.post(HostStatus, f"/hosts/{segment(host)}/retire")
