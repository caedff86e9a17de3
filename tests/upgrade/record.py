"""Records this release's workflow histories, database and agent folder, for later ones to open."""

import base64
import json
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

from opentwine import __version__
from opentwine.workers.dev.tools import POSTGRES, find_tool
from support.stack import Stack
from support.waiting import wait_until
from upgrade import fixtures
from upgrade.scenes import QUIET, Scenes, job

_RUNS_PER_WORKFLOW = 4
# Nothing that replay reads, and all of it particular to one machine.
_BLANKED = {"identity", "workerIdentity", "stackTrace"}
_WITHOUT_ROWS = ("tokens", "secrets", "relay_*")
# These tell of processes that are gone, or are only caches.
_LEFT_OUT = ("logs/", "attempts/", "action-runs/", "profile/root/", "restic-cache/")
_SESSION_LINES = re.compile(r"^(\\|--|SET |SELECT pg_catalog.set_config).*\n|^\n", re.MULTILINE)


def play(scenes):
    """Returns the host that has the job with a volume. Some work is left under way."""
    api = scenes.api
    scenes.hold_restart("held")
    scenes.change_shard()
    scenes.swap_hosts("held")
    api.jobs.delete("held")
    wait_until(lambda: api.jobs.approve("held"), ignoring=Exception)
    scenes.steer_a_rollout()
    scenes.roll_globally("everywhere")
    scenes.maintain("patch", ["host-1", "host-2"])
    for name in ("web", "everywhere"):
        scenes.remove(name)
    scenes.lend_and_recall()
    scenes.copy_a_volume()
    scenes.run_schedules()
    keep = 'echo started >> "${volumes.data}/starts"; exec sleep 3600'
    store = {"entitlement": "shop", "volumes": {"data": {"path": "/data"}}}
    store |= {"command": ["sh", "-c", keep], "controller": {"name": "absent"}}
    scenes.deploy(job("store", **store))
    api.jobs.apply(job("store", **store, env={"RELEASE": "2"}))
    api.maintenances.apply({"name": "later", "hosts": ["host-3"], "start": "2099-01-01T00:00:00Z"})
    wait_until(lambda: list(api.jobs.operations("store")))
    return api.jobs.status("store").tasks[0].host


def _anonymous(value):
    if isinstance(value, list):
        return [_anonymous(each) for each in value]
    if not isinstance(value, dict):
        return value
    if value.get("kind") == "TASK_QUEUE_KIND_STICKY":
        return value | {"name": "sticky"}
    return {key: _anonymous(each) for key, each in value.items() if key not in _BLANKED}


def _steps(history):
    """What happened in it, in pairs: a run that adds new ones takes a new path through the code."""
    kinds = [
        (event["eventType"], json.dumps(attributes.get("activityType")))
        for event in history["events"]
        for name, attributes in event.items()
        if name.endswith("Attributes") and not name.startswith("workflowTask")
    ]
    return set(pairwise(kinds)) | set(kinds)


async def _histories(temporal):
    runs = defaultdict(list)
    async for run in temporal.list_workflows():
        handle = temporal.get_workflow_handle(run.id, run_id=run.run_id)
        history = _anonymous((await handle.fetch_history()).to_json_dict())
        runs[run.workflow_type].append({"id": run.id, "history": history})
    chosen = defaultdict(list)
    for workflow, found in runs.items():
        covered = set()
        for _ in range(_RUNS_PER_WORKFLOW):
            best = max(found, key=lambda run, seen=covered: len(_steps(run["history"]) - seen))
            if new := _steps(best["history"]) - covered:
                chosen[workflow].append(best)
                covered |= new
    return chosen


def _dump(url):
    options = ["--inserts", "--no-owner", "--no-privileges"]
    options += [f"--exclude-table-data={table}" for table in _WITHOUT_ROWS]
    pg_dump = find_tool(POSTGRES).resolve().with_name("pg_dump")
    dump = subprocess.check_output([pg_dump, *options, url], text=True)
    return _SESSION_LINES.sub("", dump).replace(f"'{socket.gethostname()}'", "'machine'")


def _agent_files(folder):
    # Without its boot id, the agent that opens them takes it that the host has restarted.
    return {
        str(path.relative_to(folder)): path.read_text()
        for path in sorted(folder.rglob("*"))
        if path.is_file()
        and path.name not in ("lock", "boot_id")
        and not str(path.relative_to(folder)).startswith(_LEFT_OUT)
    }


def _require_anonymous(name, text, stack):
    payloads = re.findall(r'"data": "([\w+/=]+)"', text)
    text += "".join(base64.b64decode(each).decode(errors="replace") for each in payloads)
    private = [stack.folder, Path(__file__).parents[2], sys.prefix, "twt_"]
    private += [stack.env["TW_SECRET_KEY"], stack.env["TW_DATABASE_URL"].split("@")[0]]
    patterns = [re.escape(str(each)) for each in private]
    patterns.append(rf"""[@'"]{re.escape(socket.gethostname())}['":]""")
    if found := re.search("|".join(patterns), text):
        raise SystemExit(f"{name} would tell of this machine, at character {found.start()}")


def main():
    folder = Path(tempfile.mkdtemp(prefix="release-"))
    print(f"if this fails, the logs are in {folder}", flush=True)
    env = QUIET | {"TW_HISTORY_LIMIT": "60", "TW_KEEP_OLD_VOLUMES_FOR": "1s"}
    stack = Stack(folder, hosts=3, shards=2, env=env)
    try:
        scenes = Scenes(stack.up())
        host = play(scenes)
        histories = wait_until(
            lambda: scenes.with_temporal(_histories),
            holds=lambda found: fixtures.registered_workflows().keys() <= found.keys(),
            timeout=20,
        )
        recorded = {f"{name}.json": runs for name, runs in histories.items()}
        recorded["agent.json"] = _agent_files(folder / "hosts" / host)
        texts = {name: json.dumps(value) for name, value in recorded.items()}
        texts["database.sql"] = _dump(stack.env["TW_DATABASE_URL"]).replace(
            str(folder / "backups"), "/backups"
        )
    finally:
        stack.down()
    for name, text in texts.items():
        _require_anonymous(name, text, stack)
    print(f"recorded {fixtures.write(__version__, texts)}")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
