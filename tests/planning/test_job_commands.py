"""The invariants of `planning/jobs`, for every order of commands on every type of job."""

from contextlib import suppress
from copy import deepcopy

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from opentwine.formats.documents import parse_job
from opentwine.planning import jobs
from opentwine.planning.gate.round import run_round
from opentwine.schemas.access import SYSTEM
from opentwine.schemas.errors import BadInput, Refusal
from opentwine.schemas.messages.job_control import RoundInput
from simulation.command_rules import CommandRules
from support.world import World

SECRET = {"secrets": {"key": {"env": "KEY"}}}
TYPES = {
    "service": {},
    "stateful": {"volumes": {"data": {"path": "/data"}}},
    "system": {"type": "system", "placement": {"whole_fleet": True}},
    "batch": {"type": "batch"},
    "cron": {"type": "batch", "schedule": "@daily"},
}
PLAIN = [jobs.stop, jobs.start, jobs.pause, jobs.resume, jobs.promote, jobs.abort, jobs.restart]


def new_world():
    world = World(hosts=3)
    world.secrets["key"] = [1]
    return world


def fields(release, kind="service", *, count=4, sick=False, **update):
    usual = {"min_healthy": "0s", "progress_deadline": "5s", "max_unavailable": 1}
    env = {"RELEASE": str(release), "ACT": "sick" * sick}
    size = {} if kind == "system" else {"count": count}
    return (
        {"env": env, "update": usual | update, "resources": {"cpu": "100m"}}
        | size
        | SECRET
        | TYPES[kind]
    )


def releases(world):
    running = (p for machine in world.machines.values() for _, p in machine.running())
    return sorted(process.spec.env["RELEASE"] for process in running)


def set_secret(world):
    world.secrets["key"].append(len(world.secrets["key"]) + 1)
    return world.command("job", jobs.renew_secrets, ["key"])


class Commands(RuleBasedStateMachine):
    @initialize(kind=st.sampled_from(sorted(TYPES)))
    def deploy(self, kind):
        self.world, self.kind, self.applied = new_world(), kind, 0
        self.state = self.world.apply(**fields(0, kind)).state
        self.rules, self.may_run = CommandRules(self.world), kind != "cron"
        self.world.run()

    def command(self, command, *arguments):
        with suppress(Refusal), self.rules.watch("job", command):
            self.world.command("job", command, *arguments)
            self.may_run |= command in (jobs.restart, jobs.run_on_schedule)

    @rule(count=st.integers(1, 4), sick=st.booleans(), canary=st.booleans(), revert=st.booleans())
    def apply(self, count, sick, canary, revert):
        self.applied += 1
        canary = int(canary and self.kind in ("service", "stateful"))
        spec = fields(
            self.applied, self.kind, count=count, sick=sick, canary=canary, auto_revert=revert
        )
        self.command(jobs.apply, parse_job({"name": "job", "command": ["run"]} | spec))

    @rule(command=st.sampled_from([*PLAIN, jobs.run_on_schedule, jobs.approve]))
    def plain_command(self, command):
        self.command(command)

    @rule(
        command=st.sampled_from([jobs.scale, jobs.restart, jobs.revert]), number=st.integers(0, 5)
    )
    def command_with_a_number(self, command, number):
        self.command(command, number)

    @rule(index=st.integers(0, 3), discard=st.booleans())
    def replace(self, index, discard):
        self.command(jobs.replace, index, discard)

    @rule()
    def set_secret(self):
        self.world.secrets["key"].append(len(self.world.secrets["key"]) + 1)
        self.command(jobs.renew_secrets, ["key"])

    @rule(seconds=st.sampled_from([1, 3, 20]))
    def pass_time(self, seconds):
        for _ in range(seconds):
            self.world.step()
            self.rules.check()
            assert self.state.job.waiting or not (self.state.operations or self.state.rolling_out)

    @invariant()
    def a_cron_job_runs_only_when_it_is_told_to(self):
        assert self.may_run or not self.world.starts


TestCommands = Commands.TestCase
TestCommands.settings = settings(
    max_examples=150,
    stateful_step_count=25,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)


@pytest.fixture
def world():
    world = new_world()
    world.apply(**fields(1))
    world.run()
    return world


def test_a_command_and_a_round_leave_their_arguments_as_they_are(world):
    world.apply(**fields(2))
    state = world.jobs["job"].state
    before = deepcopy(state)
    changes, _ = run_round(state, RoundInput(job="job"))
    jobs.stop(state, jobs.Context(SYSTEM, {}, 9))
    assert changes.operations and state == before


def test_a_scale_in_stops_sick_tasks_first(world):
    sick = next(p for m in world.machines.values() for slot, p in m.running() if slot[1] == 0)
    sick.spec = sick.spec.model_copy(update={"env": {"RELEASE": "1", "ACT": "sick"}})
    world.step()
    world.command("job", jobs.scale, 1)
    world.run()
    assert len(world.healthy()) == 1


def test_only_promote_ends_a_canary_however_the_job_is_scaled(world):
    world.apply(**fields(2, canary=1))
    for count in (4, 1, 4):
        world.command("job", jobs.scale, count)
        world.idle_for(15)
        assert world.jobs["job"].state.rollout.state == "canary"
    assert releases(world) == ["1", "1", "1", "2"]
    world.command("job", jobs.promote)
    world.run()
    assert releases(world) == ["2"] * 4


@pytest.mark.parametrize("aborted", [True, False])
def test_a_new_secret_reaches_every_task_on_the_release_that_it_runs(world, aborted):
    state = world.apply(**fields(2, canary=1)).state
    world.idle_for(10)
    if aborted:
        world.command("job", jobs.abort)
    set_secret(world)
    world.idle_for(30)
    assert releases(world) == ["1", "1", "1", "2"]
    assert [state.revisions[t.revision].secret_versions for t in state.regular()] == [
        {"key": 2}
    ] * 4


def test_a_revert_waits_for_resume(world):
    world.apply(**fields(2))
    world.run()
    world.command("job", jobs.pause)
    assert "tw job resume" in world.command("job", jobs.revert, 1).note
    world.idle_for(10)
    assert releases(world) == ["2"] * 4


def test_a_revert_keeps_a_count_that_was_set_by_hand_although_the_specs_differ(world):
    world.apply(**fields(2, count=3))
    world.command("job", jobs.scale, 8)
    world.command("job", jobs.revert, 1)
    world.run()
    assert releases(world) == ["1"] * 8


def test_a_revert_to_a_revision_whose_secret_is_gone_is_refused(world):
    world.apply(**fields(2) | {"secrets": {}})
    world.run()
    del world.secrets["key"]
    with pytest.raises(BadInput, match="uses the secret key"):
        world.command("job", jobs.revert, 1)


@pytest.mark.parametrize("kind", ["batch", "cron"])
def test_no_side_effect_runs_a_finished_batch_task_again(kind):
    world = new_world()
    world.apply(**fields(1, kind, count=2))
    world.command("job", jobs.run_on_schedule)
    world.run(
        lambda: [task.outcome for task in world.jobs["job"].state.regular()] == ["succeeded"] * 2
    )
    set_secret(world)
    for command in [
        (jobs.stop,),
        (jobs.start,),
        (jobs.scale, 0),
        (jobs.scale, 2),
        (jobs.replace, 0, True),
    ]:
        world.command("job", *command)
        world.idle_for(5)
    if kind == "cron":
        world.apply(**fields(1, kind, count=3))
        world.idle_for(5)
    assert len(world.starts) == 2
