"""What service teams, their controllers and plain bad luck do to three jobs."""

from contextlib import suppress
from dataclasses import replace

from opentwine.formats.documents import parse_job
from opentwine.planning import jobs
from opentwine.planning.rebalance import Move
from opentwine.schemas.errors import Refusal
from opentwine.schemas.taskcontrol import Response
from simulation.command_rules import CommandRules
from support.world import approve_all

PEERS = {"peers": {"text": "{{ tasks }}", "template": True}}
KINDS = {
    "web": {"ports": {"http": "auto"}},
    "edge": {"ports": {"http": 8080}, "image": "registry.example.com/edge:1"},
    "db": {"volumes": {"data": {"path": "/data"}}, "controller": {"name": "db"}},
    "quorum": {
        "volumes": {"data": {"path": "/data", "movable": True}},
        "controller": {"name": "quorum"},
        "ports": {"peer": "auto"},
        "files": PEERS,
    },
    "lock": {"on_host_lost": "wait"},
    "cache": {"controller": {"name": "cache"}},
    "train": {"type": "batch", "gang": True, "retries": 1},
    "crunch": {"type": "batch", "retries": 2},
    "monitor": {"type": "system", "placement": {"whole_fleet": True}},
}
SECRET = {"secrets": {"key": {"env": "KEY"}}}
# With some seeds, these reload their files and their secret. One file lists every healthy task.
RELOADING = ("web", "cache", "quorum", "monitor")
HUP = {"on_change": {"signal": "HUP"}}
SURGING = ("web", "edge", "cache")
IMPACTS = ("network", "runtime_state", "runtime_state", "full_state", "host_loss")
ENTITLEMENTS = ("default", "small", "small", "guest", "spot", "spot")


class Users:
    """Each change takes a job's name, and returns what a failure's log should say of it."""

    def __init__(self, region, reloads=False):
        self.reloading = RELOADING if reloads else ()
        self.region, self.random = region, region.random
        self.names = self.random.sample(sorted(KINDS), 3)
        self.listed = self.names
        self.fields = {name: {} for name in self.names}
        self.may_lose_data = {"quorum"}
        self.drains = []
        # Jobs have this many times the tasks, which are this many times as small.
        self.size = 1
        self.rules = CommandRules(region)
        region.secrets["key"] = [1]

    def some_host(self):
        return self.random.choice(sorted(self.region.hosts))

    def release(self, name, calm=False, last=False):
        pick, kind = self.random.choice, KINDS[name].get("type", "service")
        update = {"min_healthy": pick(["0s", "2s"]), "progress_deadline": "12s"}
        update |= {"max_unavailable": pick([1, 1, 2, "50%"]), "auto_revert": pick([True, False])}
        if kind == "service" and not calm:
            update["canary"] = pick([0, 0, 1])
        if name in SURGING and pick([True, False]):
            update |= {"max_surge": pick([1, 2]), "max_unavailable": pick([0, 1])}
        act = "" if calm else pick(["", "", "sick", "long" if kind == "batch" else ""])
        milli = 100 if kind == "system" or calm else 1000 * pick([1, 1, 2, 3])
        fields = self.fields[name] | {
            "env": {"RELEASE": str(self.region.now), "ACT": act},
            "resources": {"cpu": f"{milli // self.size}m"},
            "update": update,
            # Shorter than a recall's deadline, so that there is time to ask.
            "stop": {"delay": "0s", "timeout": "2s"},
        }
        if kind != "system":
            fields["count"] = self.random.randint(1, 3 if calm else 5) * self.size
        if "volumes" in KINDS[name]:
            fields.setdefault("entitlement", pick(["default", "small"]))
        elif kind != "system":
            earlier = [fields["entitlement"]] * 4 if "entitlement" in fields else []
            fields["entitlement"] = "default" if last else pick([*earlier, *ENTITLEMENTS])
        secret = SECRET
        if name in self.reloading:
            secret = {"secrets": {"key": {"file": "key", **HUP}}}
            fields["files"] = self._files(calm)
            if name == "quorum":
                fields["files"]["peers"] = PEERS["peers"] | {"on_change": "ignore"}
            if self.fields[name] and not last and pick([True, True, False]):
                same = {"env", "resources", "entitlement"} & fields.keys()
                fields |= {key: self.fields[name][key] for key in same}
        self.fields[name] = fields
        if name not in self.region.jobs:
            self.region.apply(name, **KINDS[name] | fields | secret)
        else:
            self.command(
                name,
                jobs.apply,
                parse_job({"name": name, "command": ["run"]} | KINDS[name] | fields | secret),
            )
        return fields

    def _files(self, calm):
        listing = "".join(f"{{{{ jobs.{name}.healthy }}}}" for name in self.listed)
        act = "" if calm else self.random.choice(["", "", "sick", "refused"])
        return {
            "list": {"text": listing, "template": True, **HUP},
            "act": {"text": act, **HUP},
            "release": {"text": str(self.region.now), **HUP},
        }

    def command(self, name, command, *arguments):
        """Every command goes through here, so that the rules on commands are checked."""
        with suppress(Refusal), self.rules.watch(name, command):
            self.region.command(name, command, *arguments)
            self.region.seen[f"command {command.__name__}"] += 1
        return command.__name__, *arguments

    def scale(self, name):
        return self.command(name, jobs.scale, self.random.randint(0, 5) * self.size)

    def stop_or_start(self, name):
        is_running = self.region.jobs[name].state.job.goal == "run"
        return self.command(name, jobs.stop if is_running else jobs.start)

    def steer(self, name):
        pause = jobs.resume if self.region.jobs[name].state.job.paused else jobs.pause
        return self.command(
            name, self.random.choice([pause, jobs.promote, jobs.restart, jobs.abort])
        )

    def revert(self, name):
        state = self.region.jobs[name].state
        return self.command(name, jobs.revert, self.random.choice(sorted(state.revisions)))

    def set_secret(self, _):
        versions = self.region.secrets["key"]
        versions.append(len(versions) + 1)
        return [self.command(name, jobs.renew_secrets, ["key"]) for name in self.names]

    def request(self, name):
        state = self.region.jobs[name].state
        tasks = [task for task in state.regular() if task.host]
        if not tasks:
            return None
        task, how = self.random.choice(tasks), self.random.choice(["restart", "replace", "move"])
        if how == "restart":
            return self.command(name, jobs.restart, task.index)
        if how == "move" and not state.spec.volumes:
            move = Move(name, task.index, task.host, self.some_host(), "cpu", "a test asks for it")
            return self.command(name, jobs.rebalance, [move], 1)
        self.may_lose_data.add((name, task.index))
        return self.command(name, jobs.replace, task.index, True)

    def drain(self, _):
        """One that no planner leads, so that holds meet in any order and any phase."""
        host, pick = self.some_host(), self.random.choice
        cause = pick(["maintenance", "maintenance", "profile", "recall"])
        impact = pick(IMPACTS) if cause == "maintenance" else "runtime_state"
        deadline = self.region.now + 8 if cause == "recall" or pick([0, 0, 1]) else None
        phase = pick(["draining"] * 3 + ["notice"])
        drain = self.region.drain(host, cause, impact=impact, deadline=deadline, phase=phase)
        self.drains.append((host, drain))
        return host, drain

    def end_drain(self, _):
        if not self.drains:
            return None
        host, drain = self.drains.pop(self.random.randrange(len(self.drains)))
        self.region.end_drain(host, drain)
        if drain.phase == "notice":
            drain = replace(drain, phase="draining")
            self.region.hosts[host].drains.append(drain)
            self.drains.append((host, drain))
        return host, drain.id

    def take_port(self, _):
        machine = self.region.machines[self.some_host()]
        machine.busy_ports = set() if machine.busy_ports else {8080, *range(20_000, 25_000)}
        return machine.view.name

    def crash_task(self, name):
        for machine in self.region.machines.values():
            for slot, process in machine.running():
                if slot[0] == name and process.state == "running" and self.random.random() < 0.4:
                    process.healthy = False
                    process.restarts += 1
            if machine.reachable:
                self.region.report(machine)

    def crash_scheduler(self, name):
        """A round commits, and all that it was to send is lost. Temporal then retries it."""
        job = self.region.jobs[name]
        job.offer = None
        self.region.round(job, lose_result=True)
        job.resend = True

    def unsettle_controller(self, name):
        random = self.random

        def unruly(request):
            ids = [op.id for op in request.pending]
            ack = random.choices([*ids, "nonsense", f"{name}.1"], k=random.randint(0, 6))
            actions = {id_: random.choice(["move", "stop_in_place", "leave"]) for id_ in ids[:1]}
            return Response(ack=ack, actions=actions)

        controller = random.choice([unruly, unruly, lambda request: None, approve_all])
        self.region.jobs[name].controller = controller
        return controller.__name__

    def wait_for_weeks(self, _):
        self.region.now += 21 * 86_400

    def heal(self):
        for host, drain in self.drains:
            self.region.end_drain(host, drain)
        for machine in self.region.machines.values():
            machine.busy_ports = set()
        for name, job in self.region.jobs.items():
            job.controller = approve_all
            self.command(name, jobs.resume)
            self.command(name, jobs.promote)
            for task in job.state.tasks.values():
                task.choices = {}
