"""Random mixes of changes and faults, with the invariants checked after every step.

`python tests/support/simulation.py FIRST LAST` runs a range of seeds.
"""

import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])

from opentwine.schemas.taskcontrol import Response
from opentwine.schemas.units import share_of
from support.world import World, approve_all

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


class Simulation:
    def __init__(self, seed):
        self.world = world = World(hosts=7, seed=seed)
        self.random = world.random
        world.entitle("small", quota={"hosts": 3})
        world.entitle("guest", share="default", quota={"cpu": 12})
        world.on_round = self.check_round
        self.names = self.random.sample(sorted(KINDS), 3)
        self.fields = {name: {} for name in self.names}
        self.may_lose_data = {"quorum"}
        self.checked_stops = 0
        self.log = []

    def run(self, steps=90):
        changes = [
            *[self.release] * 4,
            *[self.scale, self.drain, self.end_hold, self.lose_host, self.bring_back] * 2,
            *(self.steer, self.request, self.fence, self.unsettle_controller, self.crash_task),
            *(self.crash_scheduler, self.take_port, self.stop_or_start),
        ]
        for name in self.names:
            self.release(name, calm=True)
        for _ in range(steps):
            if self.random.random() < 0.35:
                change, name = self.random.choice(changes), self.random.choice(self.names)
                self.log.append((self.world.now, change.__name__, name, change(name)))
            self.world.step()
            self.check_hosts()
        self.heal()
        self.converge()

    def some_host(self):
        return self.random.choice(sorted(self.world.hosts))

    def release(self, name, calm=False):
        pick, kind = self.random.choice, KINDS[name].get("type", "service")
        update = {"min_healthy": pick(["0s", "2s"]), "progress_deadline": "12s"}
        update |= {"max_unavailable": pick([1, 1, 2, "50%"]), "auto_revert": pick([True, False])}
        if kind == "service" and not calm:
            update["canary"] = pick([0, 0, 1])
        if name in SURGING and pick([True, False]):
            update |= {"max_surge": pick([1, 2]), "max_unavailable": pick([0, 1])}
        act = "" if calm else pick(["", "", "sick", "long" if kind == "batch" else ""])
        fields = self.fields[name] | {
            "env": {"RELEASE": str(self.world.now), "ACT": act},
            "resources": {"cpu": "100m" if kind == "system" or calm else pick([1, 1, 2, 3])},
            "update": update,
        }
        if kind != "system":
            fields["count"] = self.random.randint(1, 3 if calm else 5)
        if kind != "system" and "volumes" not in KINDS[name]:
            earlier = fields.get("entitlement", "default")
            fields["entitlement"] = pick([earlier] * 4 + ["default", "small", "guest"])
            fields["entitlement"] = "default" if calm else fields["entitlement"]
        self.fields[name] = fields
        self.world.apply(name, **KINDS[name], **fields)
        return fields

    def scale(self, name):
        job = self.world.jobs[name].state.job
        job.count = self.random.randint(0, 5)
        return job.count

    def stop_or_start(self, name):
        state = self.world.jobs[name].state
        state.job.goal = "stop" if state.job.goal == "run" else "run"
        if state.rolling_out:
            state.rollout.state = "superseded"
        return state.job.goal

    def steer(self, name):
        state, how = (
            self.world.jobs[name].state,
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
        state = self.world.jobs[name].state
        tasks = [task for task in state.regular() if task.host and not task.outcome]
        if not tasks:
            return None
        wishes = [{"cause": "restart", "kind": "restart"}]
        wishes.append({"cause": "restart", "kind": "move", "discard": True})
        if state.spec.type == "service" and not state.spec.volumes:
            expires = self.world.now + 20
            wishes.append({"cause": "rebalance", "to": self.some_host(), "expires": expires})
        task = self.random.choice(tasks)
        task.request = self.random.choice(wishes)
        if task.request.get("discard"):
            self.may_lose_data.add((name, task.index))
        return task.index, task.request

    def drain(self, _):
        host, pick = self.some_host(), self.random.choice
        cause = pick(["maintenance", "maintenance", "profile", "recall"])
        impact = pick(IMPACTS) if cause == "maintenance" else "runtime_state"
        deadline = self.world.now + 8 if cause == "recall" or pick([0, 0, 1]) else None
        phase = pick(["draining"] * 3 + ["notice"])
        return host, self.world.hold(host, cause, impact=impact, deadline=deadline, phase=phase)

    def end_hold(self, _):
        held = [(name, hold) for name, host in self.world.hosts.items() for hold in host.holds]
        if not held:
            return None
        host, hold = self.random.choice(held)
        self.world.end_hold(host, hold)
        if hold.phase == "notice":
            self.world.hosts[host].holds.append(replace(hold, phase="draining"))
        return host, hold.id

    def lose_host(self, _):
        host, power_off, lost = self.some_host(), *self.random.choices([True, False], k=2)
        self.world.cut_off(host, power_off=power_off, lost=lost)
        return host, power_off, lost

    def fence(self, _):
        silent = [name for name, host in self.world.hosts.items() if host.silent]
        if silent:
            self.world.fence(silent[0])
        return silent[:1]

    def bring_back(self, _):
        silent = [name for name, host in self.world.hosts.items() if host.silent]
        if silent:
            self.world.reconnect(silent[-1])
        return silent[-1:]

    def take_port(self, _):
        machine = self.world.machines[self.some_host()]
        machine.busy_ports = set() if machine.busy_ports else {8080, *range(20_000, 25_000)}
        return machine.view.name

    def crash_task(self, name):
        for machine in self.world.machines.values():
            for slot, process in machine.running():
                if slot[0] == name and process.state == "running" and self.random.random() < 0.4:
                    process.healthy = False
                    process.restarts += 1
            if machine.reachable:
                self.world.report(machine)

    def crash_scheduler(self, name):
        """A round commits, and everything that it was to send is lost."""
        job = self.world.jobs[name]
        job.offer = None
        self.world.round(job, lose_result=True)

    def unsettle_controller(self, name):
        random = self.random

        def unruly(request):
            ids = [op.id for op in request.pending]
            ack = random.choices([*ids, "nonsense", f"{name}.1"], k=random.randint(0, 6))
            actions = {id_: random.choice(["move", "stop_in_place", "leave"]) for id_ in ids[:1]}
            return Response(ack=ack, actions=actions)

        controller = random.choice([unruly, unruly, lambda request: None, approve_all])
        self.world.jobs[name].controller = controller
        return controller.__name__

    def check_round(self, job, given, before):
        """Judges what a round let through by what really ran on the hosts."""
        state, name = job.state, job.state.job.name
        assert state.job.waiting or not state.pending(), "something waits and does not say why"
        answer = given.news.answer.response if given.news.answer else None
        consented = {*answer.ack, *(answer.actions or ())} if answer else set()
        for op in state.approved:
            if state.spec.controller and op.gated and not op.forced:
                assert state.operation_id(op) in consented, "approved without its controller"
            assert not op.forced or op.deadline, "forced without a deadline"
        if state.spec.type != "service":
            return
        serving = {
            slot[1]
            for machine in self.world.machines.values()
            for slot, process in machine.running()
            if slot[0] == name
            and process.healthy
            and machine.reachable
            and process.generation == getattr(before.get(slot[1]), "generation", None)
            and before[slot[1]].serving
        }
        regular = {task.index for task in state.regular() if task.has_run}
        struck = {
            index
            for index in serving & regular
            if not state.tasks[index].serving
            or state.tasks[index].generation != before[index].generation
        }
        assert struck <= {op.index for op in state.approved}, "stopped outside the gate"
        forced = {op.index for op in state.approved if op.forced}
        if struck - forced:
            self.checked_stops += 1
            down = (regular - serving) | (struck - forced)
            limit = max(1, share_of(state.spec.update.max_unavailable, state.job.count))
            assert len(down) <= limit, f"the budget of {limit} is broken: {sorted(down)} are down"

    def check_hosts(self):
        world, holders = self.world, Counter()
        for name, machine in world.machines.items():
            running = list(machine.running())
            placements = [placement for _, placement in world.placements_on(name)]
            assert sum(each.cpu for each in placements) <= machine.cpu, f"{name} is over-committed"
            assert sum(p.spec.resources.cpu_milli for _, p in running) <= machine.cpu
            ports = [port for _, process in running for port in process.ports.values()]
            assert len(ports) == len(set(ports)), f"a port is used twice on {name}"
            pools = {
                world.entitlements[p.entitlement].share or p.entitlement
                for p in placements
                if p.tenant
            }
            assert len(pools) <= 1, f"{name} has two owners"
            for slot, process in running:
                if process.spec.waits_for_fence or (
                    machine.reachable and process.state == "running"
                ):
                    holders[slot] += 1
            self.check_cleared(name, running)
        assert max(holders.values(), default=0) <= 1, f"two holders of one slot: {holders}"
        assert sum(host.user == "small" for host in world.hosts.values()) <= 3, "quota passed"
        for name, index, host in world.deleted_volumes:
            assert {name, (name, index)} & self.may_lose_data, f"{name}.{index} lost data on {host}"

    def check_cleared(self, host, running):
        for job, placement in self.world.placements_on(host):
            op = job.state.operations.get(placement.index)
            stays = not placement.tenant or (op and op.state == "left")
            if placement.cleared_for and not stays:
                assert (job.state.job.name, placement.index) not in dict(running), (
                    "cleared too soon"
                )

    def heal(self):
        """Once the faults stop, only a lack of room or a sick task may keep a job waiting."""
        world = self.world
        for name, machine in world.machines.items():
            machine.view.holds, machine.busy_ports = [], set()
            world.reconnect(name)
        for job in world.jobs.values():
            job.controller, job.state.job.paused = approve_all, False
            job.state.rollout.promoted = True
        for _ in range(100):
            self.check_hosts()
            if world.step():
                break
        for name, job in world.jobs.items():
            state = job.state
            sick = any(state.spec_of(task).env["ACT"] == "sick" for task in state.regular())
            cramped = any(op.no_room or op.blocked for op in state.operations.values())
            busy = state.operations or state.rolling_out
            assert sick or cramped or not busy, f"{name} never settles: {state.job.waiting}"

    def converge(self):
        """A good release then repairs whatever is left, and every job goes idle."""
        world = self.world
        for name in world.jobs:
            self.release(name, calm=True)
        for _ in range(300):
            idle = world.step() and not any(
                process.spec.type == "batch"
                for machine in world.machines.values()
                for _, process in machine.running()
            )
            self.check_hosts()
            if idle:
                break
        for name, job in world.jobs.items():
            state = job.state
            assert idle and state.rollout.state == "succeeded", (
                f"{name} is stuck: {state.job.waiting}"
            )
            if state.spec.type == "batch":
                assert {task.outcome for task in state.regular()} == {"succeeded"}
            else:
                assert len(world.healthy(name)) == state.job.count
        for machine in world.machines.values():
            for (name, _), process in machine.running():
                assert process.spec.env == world.jobs[name].state.spec.env, f"{name} leaked a task"


def run_seed(seed):
    simulation = Simulation(seed)
    try:
        simulation.run()
    except Exception as error:
        error.add_note(f"To see it again: python tests/support/simulation.py {seed} {seed}")
        error.add_note("\n".join(map(str, simulation.log)))
        raise
    return simulation


if __name__ == "__main__":
    seeds = range(int(sys.argv[1]), int(sys.argv[2]) + 1)
    stops = sum(run_seed(seed).checked_stops for seed in seeds)
    print(f"{len(seeds)} seeds held; {stops} rounds that stopped healthy tasks were within budget")
