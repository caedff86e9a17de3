"""One seed: a random mix of changes and faults, with the invariants checked after every step."""

from functools import partial

from simulation import checks
from simulation.hardware import Hardware
from simulation.health import Health
from simulation.loans import Loans
from simulation.maintenances import Maintenances
from simulation.rebalancing import rebalance
from simulation.region import Region
from simulation.switches import Switches
from simulation.users import Users

# Of each thousand seeds, jobs reload in those from this one on.
FIRST_WITH_RELOADS = 500


class Simulation:
    def __init__(self, seed):
        self.region = region = Region(seed)
        self.users = Users(region, reloads=seed % 1000 >= FIRST_WITH_RELOADS)
        self.health, self.loans = Health(region), Loans(region)
        self.switches, self.maintenances = Switches(region), Maintenances(region)
        self.hardware = Hardware(region)
        self.planners = (self.health, self.maintenances, self.loans, self.switches)
        region.on_round = partial(checks.check_round, region)
        region.on_stop = partial(checks.check_stop, region)
        self.log = []

    def run(self):
        self.disturb(steps=100, chance=0.35)
        self.heal()
        self.converge()

    def disturb(self, steps, chance):
        users, health, random = self.users, self.health, self.region.random
        changes = [
            *[users.release] * 5,
            *[users.scale, users.end_drain, health.bring_back, self.maintenances.begin] * 2,
            *[health.lose_hosts, self.rebalance] * 2,
            *(users.steer, users.request, users.stop_or_start, users.drain, users.take_port),
            *(users.unsettle_controller, users.crash_task, users.crash_scheduler),
            *(health.fence, health.release_brake, self.maintenances.steer),
            *(self.loans.recall_all, self.loans.change_terms),
            *(self.switches.change_profile, self.switches.spoil_host, users.wait_for_weeks),
            *(users.revert, users.set_secret, self.hardware.resize, self.hardware.change_address),
        ]
        for name in users.names:
            users.release(name, calm=True)
        for _ in range(steps):
            if random.random() < chance:
                change, name = random.choice(changes), random.choice(users.names)
                self.log.append((self.region.now, change.__qualname__, name, change(name)))
            self.step()

    def rebalance(self, _):
        return rebalance(self.region)

    def step(self):
        """True if every job is idle, and every planner done or waiting for a person."""
        for planner in self.planners:
            self.region.refresh()
            planner.step()
        idle = self.region.step()
        checks.check_hosts(self.region, self.users.may_lose_data, self.hardware.limits())
        self.hardware.note_use()
        self.users.rules.check()
        for planner in self.planners:
            planner.check()
        return idle and not self.unfinished()

    def unfinished(self):
        return [each for planner in self.planners for each in planner.unfinished()]

    def heal(self):
        """Once the faults stop, only no room, a sick task or a drain may keep a job waiting."""
        for part in (self.users, self.health, self.switches, self.maintenances):
            part.heal()
        steps = 0
        # Each stop may wait half a minute for clients that cannot reload, which is not counted.
        for _ in range(1000):
            tasks = [task for job in self.region.jobs.values() for task in job.state.tasks.values()]
            steps += all(task.unlisted_at is None for task in tasks)
            if self.step() or steps == 150:
                break
        for name, job in self.region.jobs.items():
            state = job.state
            specs = [state.spec_of(task) for task in state.regular()]
            acts = {s.env["ACT"] for s in specs} | {f.text for s in specs for f in s.files.values()}
            sick = acts & {"sick", "refused"}
            cramped = any(op.no_room or op.blocked for op in state.operations.values())
            held = any(state.drains_of(state.host_of(task)) for task in state.regular())
            busy = state.operations or state.rolling_out
            assert sick or cramped or held or not busy, f"{name} never settles: {state.job.waiting}"
        self.hardware.check_that_the_excess_is_dealt_with()
        self.hardware.heal()

    def converge(self):
        """A good release then repairs whatever is left, and all work ends."""
        region = self.region
        for name in region.jobs:
            self.users.release(name, calm=True, last=True)
        self._settle()
        assert not self.maintenances.unfinished(), self.maintenances.unfinished()
        if self.maintenances.state:
            self.maintenances.cancel()
            self._settle()
        assert not self.maintenances.state, "a maintenance cannot be cancelled"
        assert not self.unfinished(), self.unfinished()
        for name, job in region.jobs.items():
            state = job.state
            assert state.rollout.state == "succeeded", f"{name} is stuck: {state.job.waiting}"
            if state.spec.type == "batch":
                assert {task.outcome for task in state.regular()} == {"succeeded"}
            else:
                healthy = len(region.healthy(name))
                assert healthy == state.job.count, f"{name} stays short: {state.job.waiting}"
            assert all(op.blocked for op in state.operations.values()), f"{name} is never idle"
        for machine in region.machines.values():
            for (name, _), process in machine.running():
                assert process.spec.env == region.jobs[name].state.spec.env, f"{name} leaked a task"
        checks.check_files(region)
        self.hardware.check_addresses()

    def _settle(self):
        """What still stands after a minute is given hours, as drains are that were given up."""
        region = self.region
        for _ in range(5):
            for _ in range(60):
                idle, machines = self.step(), region.machines.values()
                if idle and all(p.spec.type != "batch" for m in machines for _, p in m.running()):
                    return
            region.now += 86_400


def run_seed(seed):
    simulation = Simulation(seed)
    try:
        simulation.run()
    except Exception as error:
        error.add_note(f"To see it again: scripts/simulate {seed}")
        error.add_note("\n".join(map(str, simulation.log)))
        raise
    return simulation.region
