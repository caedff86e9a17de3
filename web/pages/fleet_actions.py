"""Actions on hosts, profiles, maintenances and the brake. GET asks to confirm; POST acts."""

from typing import Annotated, Any, Literal

from fastapi import Form, Response

from ...activities import dry_runs, entitlements, retirement
from ...activities import maintenance_commands as commands
from ...schemas.views.maintenance import DrainHosts
from ...store.broker import health
from ...store.views import hosts, maintenance, pools
from ..api.common import NamePath
from ..undraining import undrain
from .visit import Visit, VisitDep, go_to, page_router

router = page_router()

_HostVerb = Literal["drain", "undrain", "fence", "retire"]
_MaintenanceVerb = Literal["pause", "resume", "cancel", "done"]

_EFFECTS = {
    "drain": "It takes no new tasks, and its tasks move or stop as their controllers allow.",
    "undrain": "Its drains and its quarantine end. It takes tasks again once it answers, unless it "
    "is cordoned for another reason.",
    "fence": "You confirm that nothing runs there. If it is in fact running, the tasks that start "
    "elsewhere run twice, which can corrupt their data.",
    "retire": "It leaves the fleet permanently. It must be empty or fenced.",
    "retry": "It is tried again on the hosts where it failed, and their quarantine ends.",
    "pause": "No further host is drained until it is resumed.",
    "resume": "It continues, and retries the hosts that failed.",
    "cancel": "No further host is drained. Hosts in maintenance return after the usual checks.",
    "done": "The hosts that were handed over return to service after the usual checks.",
    "release": "The hosts that are silent now count as lost. If they are only cut off, the tasks "
    "that start elsewhere run twice.",
}
_RISKY = ("drain", "fence", "retire", "cancel", "release")
# A button called just "Cancel" would seem to leave the page.
_BUTTONS = {"cancel": "Cancel the maintenance", "done": "Hand back"}


def _ask(visit: Visit, verb: str, what: str, back: str, **values: Any) -> Response:
    asked = "hand back the hosts of" if verb == "done" else verb
    visit.caller.require_fleet_operator(f"{asked} {what}")
    return visit.confirm(
        question=f"{asked.capitalize()} {what}?",
        effect=_EFFECTS[verb],
        verb=verb,
        button=_BUTTONS.get(verb),
        risky=verb in _RISKY,
        back=back,
        **values,
    )


def _drain_of(name: str, deadline: str) -> DrainHosts:
    return DrainHosts(hosts=[name], deadline=deadline.strip() or None)


@router.get("/hosts/{name}/actions/{verb}")
async def ask_about_host(
    visit: VisitDep, name: NamePath, verb: _HostVerb, deadline: str = ""
) -> Response:
    await visit.read(hosts.host_status, name)
    found = None
    if verb == "fence":
        found = await visit.try_out(dry_runs.fence, name)
    elif verb == "drain":
        settings = visit.services.settings
        found = await visit.try_out(dry_runs.drain, _drain_of(name, deadline), settings)
    return _ask(visit, verb, name, f"/hosts/{name}", dry_run=found)


@router.post("/hosts/{name}/actions/{verb}")
async def act_on_host(
    visit: VisitDep, name: NamePath, verb: _HostVerb, deadline: Annotated[str, Form()] = ""
) -> Response:
    settings = visit.services.settings
    if verb == "drain":
        made = await visit.change(commands.drain, _drain_of(name, deadline), settings)
        return go_to(f"/maintenance/{made}")
    if verb == "undrain":
        await undrain(visit.services, visit.caller, [name])
    elif verb == "retire":
        await visit.change(retirement.retire_host, name)
    else:
        await visit.change(health.fence, name)
    return go_to(f"/hosts/{name}")


@router.get("/profiles/{name}/actions/retry")
async def ask_about_profile(visit: VisitDep, name: NamePath) -> Response:
    await visit.read(pools.profile_status, name)
    return _ask(visit, "retry", f"profile {name}", f"/profiles/{name}")


@router.post("/profiles/{name}/actions/retry")
async def retry_profile(visit: VisitDep, name: NamePath) -> Response:
    await visit.change(entitlements.retry_profile, name)
    return go_to(f"/profiles/{name}")


@router.get("/maintenance/{name}/actions/{verb}")
async def ask_about_maintenance(
    visit: VisitDep, name: NamePath, verb: _MaintenanceVerb
) -> Response:
    await visit.read(maintenance.maintenance_status, name)
    return _ask(visit, verb, f"maintenance {name}", f"/maintenance/{name}")


@router.post("/maintenance/{name}/actions/{verb}")
async def act_on_maintenance(visit: VisitDep, name: NamePath, verb: _MaintenanceVerb) -> Response:
    settings = visit.services.settings
    if verb == "done":
        await visit.change(commands.hand_back, name, [], settings)
    else:
        command = {"pause": commands.pause, "resume": commands.resume, "cancel": commands.cancel}
        await visit.change(command[verb], name, settings)
    return go_to(f"/maintenance/{name}")


@router.get("/failover/release")
async def ask_about_brake(visit: VisitDep) -> Response:
    found = await visit.try_out(dry_runs.release_brake)
    return _ask(visit, "release", "the failover brake", "/", dry_run=found)


@router.post("/failover/release")
async def release_brake(visit: VisitDep) -> Response:
    await visit.change(health.release_brake)
    return go_to("/")
