"""What service teams, their controllers and plain bad luck do to three jobs."""

from dataclasses import replace

from opentwine.schemas.taskcontrol import Response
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
SURGING = ("web", "edge", "cache")
IMPACTS = ("network", "runtime_state", "runtime_state", "full_state", "host_loss")
ENTITLEMENTS = ("default", "small", "small", "guest", "spot", "spot")


class Users:
    """Each change takes a job's name, and returns what a failure's log should say of it."""

    def __init__(self, region):
        self.region, self.random = region, region.random
        self.names = self.random.sample(sorted(KINDS), 3)
        self.fields = {name: {} for name in self.names}
        self.may_lose_data = {"quorum"}
        self.holds = []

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
        fields = self.fields[name] | {
            "env": {"RELEASE": str(self.region.now), "ACT": act},
            "resources": {"cpu": "100m" if kind == "system" or calm else pick([1, 1, 2, 3])},
            "update": update,
            # Shorter than a recall's deadline, so that there is time to ask.
            "stop": {"delay": "0s", "timeout": "2s"},
        }
        if kind != "system":
            fields["count"] = self.random.randint(1, 3 if calm else 5)
        if "volumes" in KINDS[name]:
            fields.setdefault("entitlement", pick(["default", "small"]))
        elif kind != "system":
            earlier = [fields["entitlement"]] * 4 if "entitlement" in fields else []
            fields["entitlement"] = "default" if last else pick([*earlier, *ENTITLEMENTS])
        self.fields[name] = fields
        self.region.apply(name, **KINDS[name], **fields)
        return fields

    def scale(self, name):
        job = self.region.jobs[name].state.job
        job.count = self.random.randint(0, 5)
        return job.count

    def stop_or_start(self, name):
        state = self.region.jobs[name].state
        state.job.goal = "stop" if state.job.goal == "run" else "run"
        if state.rolling_out:
            state.rollout.state = "superseded"
        return state.job.goal

    def steer(self, name):
        state, how = (
            self.region.jobs[name].state,
            self.random.choice(["pause", "promote", "restart"]),
        )
        if how == "pause":
            state.job.paused = not state.job.paused
        elif how == "promote":
            state.rollout.promoted = True
        else:
            state.job.restart_before = state.next_generation()
        return how

    def request(self, name):
        state = self.region.jobs[name].state
        tasks = [task for task in state.regular() if task.host and not task.outcome]
        if not tasks:
            return None
        wishes = [{"cause": "restart", "kind": "restart"}]
        wishes.append({"cause": "restart", "kind": "move", "discard": True})
        if state.spec.type == "service" and not state.spec.volumes:
            expires = self.region.now + 20
            wishes.append({"cause": "rebalance", "to": self.some_host(), "expires": expires})
        task = self.random.choice(tasks)
        task.request = self.random.choice(wishes)
        if task.request.get("discard"):
            self.may_lose_data.add((name, task.index))
        return task.index, task.request

    def hold(self, _):
        """One that no planner leads, so that holds meet in any order and any phase."""
        host, pick = self.some_host(), self.random.choice
        cause = pick(["maintenance", "maintenance", "profile", "recall"])
        impact = pick(IMPACTS) if cause == "maintenance" else "runtime_state"
        deadline = self.region.now + 8 if cause == "recall" or pick([0, 0, 1]) else None
        phase = pick(["draining"] * 3 + ["notice"])
        hold = self.region.hold(host, cause, impact=impact, deadline=deadline, phase=phase)
        self.holds.append((host, hold))
        return host, hold

    def end_hold(self, _):
        if not self.holds:
            return None
        host, hold = self.holds.pop(self.random.randrange(len(self.holds)))
        self.region.end_hold(host, hold)
        if hold.phase == "notice":
            hold = replace(hold, phase="draining")
            self.region.hosts[host].holds.append(hold)
            self.holds.append((host, hold))
        return host, hold.id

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
        for host, hold in self.holds:
            self.region.end_hold(host, hold)
        for machine in self.region.machines.values():
            machine.busy_ports = set()
        for job in self.region.jobs.values():
            job.controller, job.state.job.paused = approve_all, False
            job.state.rollout.promoted = True
            for task in job.state.tasks.values():
                task.choices = {}
