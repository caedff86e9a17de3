"""The second part of the demo: a busy fleet to look at and to try commands on."""

import itertools
import shlex
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...schemas.errors import Conflict, NotFound, Unavailable
from ...schemas.views.events import EventView
from .etcd_rollout import decision
from .narrator import Narrator
from .region import Region, shipped

_RELEASE_EVERY = 60.0
_SUGGESTIONS = {
    "tw job status web": "tasks, and what they wait for",
    "tw job restart etcd": "the leader goes last again",
    "tw logs train --follow": "the batch work's output",
    "tw entitlement recall research": "take the lent hosts back",
}
_SHOWN_EVENTS = ("maintenance.", "loan.", "operations.", "rollout.")


def give_tour(region: Region, narrator: Narrator) -> None:
    """Returns at Ctrl-C."""
    documents = shipped("tour.yaml")
    with suppress(KeyboardInterrupt):
        narrator.say()
        narrator.say("Now a tour of what else a region does. Ctrl-C ends it at any time.")
        _roll_web(region, narrator, documents["web"])
        _maintain(region, narrator, documents["kernel-patch"])
        _lend(region, narrator, documents["research"], documents["train"])
        _suggest_commands(region, narrator)
        _keep_releasing(region, narrator, documents["web"])


def _wording(event: EventView) -> str | None:
    if event.kind.startswith("controller.") or event.data.get("reason"):
        text = decision(event)
    else:
        text = event.message if event.kind.startswith(_SHOWN_EVENTS) else None
    return f"{event.job}: {text}" if text and event.job else text


def _release(web: dict[str, Any], number: int) -> dict[str, Any]:
    return web | {"files": {"index.html": {"text": f"Release {number}"}}}


def _roll_web(region: Region, narrator: Narrator, web: dict[str, Any]) -> None:
    narrator.chapter("A rollout: a web job needs no controller, only a budget of 2 tasks down")
    for number in (1, 2):
        region.roll_out(
            _release(web, number), lambda: narrator.show_events(region.client, _wording)
        )


def _maintain(region: Region, narrator: Narrator, maintenance: dict[str, Any]) -> None:
    client, name = region.client, maintenance["name"]
    member = next(client.tasks.list("etcd"))
    narrator.chapter(f"A maintenance: patch {member.host}, where etcd's task {member.index} runs")
    client.maintenances.apply(maintenance | {"hosts": [member.host]})

    def is_over() -> bool:
        ended = client.maintenances.status(name).ended_at
        narrator.show_events(client, _wording)
        return ended is not None

    region.wait_until(is_over, lambda: client.maintenances.status(name).reason)


def _lend(region: Region, narrator: Narrator, team: dict[str, Any], work: dict[str, Any]) -> None:
    narrator.chapter("A loan: batch work borrows idle hosts, until they are needed")
    region.client.entitlements.apply(team)
    region.roll_out(work, lambda: narrator.show_events(region.client, _wording))
    borrowed = ", ".join(host.name for host in region.client.hosts.list(lent_to=team["name"]))
    narrator.moment(f"{work['name']} runs on hosts lent to {team['name']}: {borrowed}")


def _suggest_commands(region: Region, narrator: Narrator) -> None:
    narrator.chapter("Your turn: the fleet keeps running until Ctrl-C")
    narrator.fields({"Pages": region.page("/"), "Temporal": region.env["TW_TEMPORAL_UI_URL"]})
    narrator.say()
    narrator.detail("In another terminal:")
    narrator.detail(f"  set -a; . {shlex.quote(str(region.folder / 'env'))}; set +a")
    narrator.detail(f"  PATH={shlex.quote(str(Path(sys.executable).parent))}:$PATH")
    narrator.fields({f"  {command}": f"# {why}" for command, why in _SUGGESTIONS.items()})
    narrator.say()
    narrator.detail("Until you change it, web gets a new release each minute. What happens:")


def _keep_releasing(region: Region, narrator: Narrator, web: dict[str, Any]) -> None:
    client, releases = region.client, itertools.count(3)
    revision, due = client.jobs.summary("web").revision, time.monotonic() + _RELEASE_EVERY
    while region.process.poll() is None:
        # The user may have crashed a part of the stack, or taken the job over.
        with suppress(Unavailable, Conflict, NotFound):
            narrator.show_events(client, _wording)
            if time.monotonic() > due:
                due = time.monotonic() + _RELEASE_EVERY
                job = client.jobs.summary("web")
                if job.state == "running" and job.count == web["count"]:
                    release = _release(web, next(releases))
                    revision = client.jobs.apply(release, if_revision=revision).revision
        with suppress(subprocess.TimeoutExpired):
            region.process.wait(1)
    raise Unavailable("the demo's dev stack has been stopped")
