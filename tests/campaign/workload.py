"""The jobs, and the people who keep changing them."""

import sys
from collections import Counter
from contextlib import suppress
from functools import cache
from pathlib import Path

from campaign.faults import SHARDS
from campaign.judge import Promise
from campaign.volumes import VolumeWork
from campaign.writers import PASSWORD
from opentwine.formats.documents import read_documents
from opentwine.schemas.errors import NotFound, Refusal
from support.images import busybox_image, entry, folder
from support.waiting import wait_until

TASK = [sys.executable, "-I", "-S", str(Path(__file__).with_name("task.py"))]
_EXAMPLES = Path(__file__).parents[2] / "examples"
# Changes to the example. Without strict mode, Patroni does not promise to keep every commit. The
# others make it stop and fail over sooner, and fit a small disk.
_PATRONI = {
    "synchronous_mode: true": "synchronous_mode: true\n          synchronous_mode_strict: true",
    "timeout: 2m": "timeout: 15s",
    "ttl: 30": "ttl: 12",
    "retry_timeout: 10": "retry_timeout: 5",
    "initdb: [": 'initdb: [wal-segsize: "1", ',
    "{use_pg_rewind: true}": "{use_pg_rewind: true, parameters: {max_wal_size: 32MB, "
    "min_wal_size: 4MB, shared_buffers: 16MB, dynamic_shared_memory_type: mmap}}",
}
# Patient, so that a busy machine makes no task unhealthy.
_HEALTH = {"http": "/health", "interval": "1s", "timeout": "15s", "failures": 5}
_SERVER = {"ports": {"http": "auto"}, "health": _HEALTH}
_WHOLE_HOST = {"cpu": 17}
# Containers on a private network. They cannot reach the diary, so their stops are not judged.
MESH, MESH_COUNT = "mesh", 2
# In each turn. These jobs take much CPU to restart, or have other work done to them.
_ROLLOUT_CHANCES = {"postgres": 0.05, "vault": 0.05, "etcd": 0.1, MESH: 0.05}
_CGI = {
    "name": "hostname",
    "peers": f"for i in $(seq 0 {MESH_COUNT - 1}); do wget -qO- {MESH}-$i/cgi-bin/name; done",
}


def pool_of(job):
    return "research" if job == "batch" else "shop"


@cache
def _example(name):
    text = (_EXAMPLES / f"{name}.yaml").read_text()
    for old, new in _PATRONI.items() if name == "postgres" else ():
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    example = read_documents(text.encode(), f"{name}.yaml")[0].document()
    del example["name"]
    return example | {"entitlement": "shop", "command": TASK + example["command"]}


def _mesh_image(layout):
    scripts = [
        entry(f"www/cgi-bin/{name}", f"#!/bin/sh\necho\n{line}\n", mode=0o755)
        for name, line in _CGI.items()
    ]
    return busybox_image(layout, folder("www"), folder("www/cgi-bin"), *scripts).name


class Workload:
    """With `overspend` there is one more job, whose real budget is larger than the promised one."""

    def __init__(self, api, diary, hosts, random, *, overspend=False):
        self._api, self._diary, self._hosts, self._random = api, diary, hosts, random
        self.promises = {"web": Promise(4, 1), "ledger": Promise(3, 1), "etcd": Promise(3, 1)}
        self.promises |= {"vault": Promise(2, 1), "postgres": Promise(3, 1)}
        if overspend:
            self.promises["spendthrift"] = Promise(3, 1)
        self.releases = dict.fromkeys([*self.promises, MESH], 1)
        # The text of the file that `web` reloads.
        self._settings = 1
        self._image = _mesh_image(diary.path.with_name("image"))
        self.done = Counter()
        self.volumes = VolumeWork(api, diary, "vault", self.promises["vault"].count, hosts, random)
        self._maintenances = 0
        self._maintenance = None

    def _job(self, name, *ports, **fields):
        env = {
            "DIARY": str(self._diary.path),
            "JOB": name,
            "INDEX": "${task.index}",
            "HOST": "${host.name}",
            "RELEASE": str(self.releases.get(name, 1)),
            "ADDRESS": ":".join(["${host.address}", *(f"${{ports.{each}}}" for each in ports)]),
        }
        job = {"entitlement": "shop", "command": TASK} | fields
        return job | {"name": name, "env": fields.get("env", {}) | env}

    def _mesh(self):
        return {
            "name": MESH,
            "entitlement": "shop",
            "count": MESH_COUNT,
            "image": self._image,
            "command": ["httpd", "-f", "-h", "/www"],
            "env": {"RELEASE": str(self.releases[MESH])},
            "network": "private",
            "ports": {"http": {"to": 80}},
            "health": _HEALTH | {"http": "/cgi-bin/name"},
            "stop": {"timeout": "1s"},
            "update": {"min_healthy": "0.5s"},
        }

    def service(self, name):
        if name == MESH:
            return self._mesh()
        promise = self.promises[name]
        budget = promise.count if name == "spendthrift" else promise.max_unavailable
        common = {
            "count": promise.count,
            "update": {"max_unavailable": budget, "min_healthy": "0.5s"},
        }
        if name == "etcd":
            return self._job(name, "client", **_example(name) | common)
        if name == "postgres":
            return self._job(name, "api", "postgres", **_example(name) | common)
        if name == "ledger":
            # Movable, so that a fence really hands the slot to another host.
            volumes = {"data": {"path": "/data", "movable": True}}
            common |= {"volumes": volumes, "on_host_lost": "wait", "env": {"EXCLUSIVE": "1"}}
        if name == "vault":
            common |= {
                "volumes": {"data": {"path": "/data", "copy_on_move": True, "backup": {"keep": 2}}},
                "env": {"EXCLUSIVE": "1", "VOLUME": "${volumes.data}"},
                "placement": {"max_per_host": 1},
                "on_host_lost": "wait",
            }
        if name == "web":
            settings = {"text": str(self._settings), "on_change": {"signal": "HUP"}}
            common |= {"files": {"settings": settings}, "env": {"SETTINGS": "settings"}}
        if name == "spendthrift":
            # Slow to start, so that its stops overlap however unevenly they arrive.
            common["command"] = ["sh", "-c", 'sleep 2; exec "$@"', "sh", *TASK]
        return self._job(name, "http", **_SERVER, **common)

    def deploy(self):
        api = self._api
        api.entitlements.apply({"name": "shop", "lend": {"recall_deadline": "8s"}})
        api.entitlements.apply({"name": "research", "opportunistic": True})
        for entitlement, shard in zip(("shop", "research"), SHARDS[1:], strict=True):
            if api.entitlements.status(entitlement).shard != shard:
                api.shards.move(entitlement, shard)
        wait_until(lambda: not self.moving(), 120)
        api.secrets.set("postgres-password", PASSWORD, entitlement="shop")
        for name in self.releases:
            api.jobs.apply(self.service(name))
        # Takes idle hosts for the shop and frees them again, which the shop then lends.
        peak = {"env": {"SECONDS": "86400"}, "resources": _WHOLE_HOST, "count": 0}
        api.jobs.apply(self._job("peak", **peak))
        batch = {"type": "batch", "count": 2, "retries": 1000, "entitlement": "research"}
        batch |= {"resources": _WHOLE_HOST, "env": {"SECONDS": "6"}, "stop": {"timeout": "2s"}}
        api.jobs.apply(self._job("batch", **batch))

    def keep_changing(self):
        """One turn. A request that fails is simply made again in a later one."""
        steps = (self._roll_out, self._reload, self._maintain, self._lend, self._move)
        for step in (*steps, self.volumes.begin_next):
            with suppress(Refusal):
                step()

    def _roll_out(self):
        for job in self._api.jobs.list():
            chance = 0.02 if job.state == "deploying" else _ROLLOUT_CHANCES.get(job.name, 0.8)
            if job.name in self.releases and self._random.random() < chance:
                self.roll_out(job.name)
            elif job.name == "batch" and job.state in ("succeeded", "failed"):
                self._api.jobs.restart("batch")

    def roll_out(self, name):
        self.releases[name] += 1
        self._api.jobs.apply(self.service(name))

    def _reload(self):
        if self._random.random() < 0.15:
            self._settings += 1
            self._api.jobs.apply(self.service("web"))

    def _move(self):
        if self._random.random() < 0.03:
            entitlement = self._random.choice(["shop", "research"])
            present = self._api.entitlements.status(entitlement).shard
            self._api.shards.move(entitlement, self._random.choice(sorted({*SHARDS} - {present})))
            self.done["entitlement moves"] += 1

    def moving(self):
        found = []
        for entitlement in ("shop", "research"):
            with suppress(NotFound):
                if not self._api.shards.latest_move(entitlement).ended_at:
                    found.append(f"entitlement {entitlement} is still moving")
        return found

    def _maintain(self):
        if self._maintenance is None:
            self._maintenances += 1
            self._maintenance = {
                "name": f"patch-{self._maintenances}",
                "hosts": self._random.sample(self._hosts, 2),
                "run": "noop",
            }
        self._api.maintenances.apply(self._maintenance)
        self.follow_maintenance()

    def follow_maintenance(self):
        """True once none is under way. One whose action a fault has failed is called off."""
        if self._maintenance:
            self._api.maintenances.apply(self._maintenance)
            status = self._api.maintenances.status(self._maintenance["name"])
            if status.state in ("done", "cancelled"):
                self.done[f"maintenances {status.state}"] += 1
                self._maintenance = None
            elif any(turn.state == "failed" for turn in status.hosts):
                self._api.maintenances.cancel(status.name)
        return self._maintenance is None

    def _lend(self):
        luck = self._random.random()
        if luck < 0.15:
            self._api.jobs.scale("peak", self._random.choice([0, 0, 2]))
        elif luck < 0.2:
            self._api.entitlements.recall("shop", keep_for="3s")

    def wind_down(self):
        """Says again what is wanted in the end, since any earlier request may have been lost."""
        self._api.jobs.scale("peak", 0)
        for name in self.releases:
            self._api.jobs.apply(self.service(name))

    def unfinished(self):
        """What differs from that, going by the tasks themselves."""
        found = []
        for name, promise in self.promises.items():
            running = [task.release for task in self._diary.living(name)]
            if running != [str(self.releases[name])] * promise.count:
                found.append(f"{name} runs releases {running}, not {self.releases[name]}")
        loaded = {each.pid: each.release for each in self._diary.entries() if each.what == "loaded"}
        for task in self._diary.living("web"):
            if loaded.get(task.pid) != str(self._settings):
                found.append(f"web uses settings {loaded.get(task.pid)}, not {self._settings}")
        return found
