"""Actions on hosts, maintenances and the failover brake. GET asks to confirm; POST acts."""

from typing import Annotated, Literal

from fastapi import Form, Response

from ...activities import maintenance_commands as commands
from ...schemas.views.maintenance import DrainHosts
from ...store.broker import health
from ...store.views import hosts, maintenance
from ..api.common import NamePath
from ..undraining import undrain
from .visit import Visit, VisitDep, go_to, page_router

router = page_router()

_HostVerb = Literal["drain", "undrain", "fence"]
_MaintenanceVerb = Literal["pause", "resume", "cancel"]

_EFFECTS = {
    "drain": "It takes no new tasks, and its tasks move or stop as their controllers allow.",
    "undrain": "Its drains end. It takes tasks again, unless it is cordoned for another reason.",
    "fence": "You confirm that nothing runs there, and its tasks start elsewhere. If it is in fact "
    "running, they run twice, which can corrupt their data.",
    "pause": "No further host is drained until it is resumed.",
    "resume": "It continues, and retries the hosts that failed.",
    "cancel": "No further host is drained. Hosts in maintenance return after the usual checks.",
    "release": "The hosts that are silent now count as lost, and their tasks start elsewhere. If "
    "those hosts are only cut off, their tasks will run twice.",
}
_RISKY = ("drain", "fence", "cancel", "release")


def _ask(visit: Visit, verb: str, what: str, back: str) -> Response:
    visit.caller.require_fleet_operator(f"{verb} {what}")
    return visit.show(
        "confirm",
        question=f"{verb.capitalize()} {what}?",
        effect=_EFFECTS[verb],
        verb=verb,
        risky=verb in _RISKY,
        back=back,
    )


@router.get("/hosts/{name}/actions/{verb}")
async def ask_about_host(visit: VisitDep, name: NamePath, verb: _HostVerb) -> Response:
    await visit.read(hosts.host_status, name)
    return _ask(visit, verb, name, f"/hosts/{name}")


@router.post("/hosts/{name}/actions/{verb}")
async def act_on_host(
    visit: VisitDep, name: NamePath, verb: _HostVerb, deadline: Annotated[str, Form()] = ""
) -> Response:
    settings = visit.services.settings
    if verb == "drain":
        wish = DrainHosts(hosts=[name], deadline=deadline.strip() or None)
        return go_to(f"/maintenance/{await visit.change(commands.drain, wish, settings)}")
    if verb == "undrain":
        await undrain(visit.services, visit.caller, [name])
    else:
        await visit.change(health.fence, name)
    return go_to(f"/hosts/{name}")


@router.get("/maintenance/{name}/actions/{verb}")
async def ask_about_maintenance(
    visit: VisitDep, name: NamePath, verb: _MaintenanceVerb
) -> Response:
    await visit.read(maintenance.maintenance_status, name)
    return _ask(visit, verb, f"maintenance {name}", f"/maintenance/{name}")


@router.post("/maintenance/{name}/actions/{verb}")
async def act_on_maintenance(visit: VisitDep, name: NamePath, verb: _MaintenanceVerb) -> Response:
    command = {"pause": commands.pause, "resume": commands.resume, "cancel": commands.cancel}[verb]
    await visit.change(command, name, visit.services.settings)
    return go_to(f"/maintenance/{name}")


@router.get("/failover/release")
async def ask_about_brake(visit: VisitDep) -> Response:
    return _ask(visit, "release", "the failover brake", "/")


@router.post("/failover/release")
async def release_brake(visit: VisitDep) -> Response:
    await visit.change(health.release_brake)
    return go_to("/")
