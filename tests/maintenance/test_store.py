"""Maintenances against PostgreSQL and the real gate, on hosts that need no agent."""

import itertools
import threading

import pytest

from opentwine.activities import entitlements, job_commands, job_control, retirement
from opentwine.activities import maintenance_commands as commands
from opentwine.activities import maintenance_plan as forecast
from opentwine.planning import jobs as job_rules
from opentwine.schemas.access import SYSTEM, Caller
from opentwine.schemas.errors import BadInput, Conflict
from opentwine.schemas.inventory import HostFacts
from opentwine.schemas.job import JobSpec
from opentwine.schemas.maintenance import MaintenanceSpec
from opentwine.schemas.messages.host_steps import ActionOutcome
from opentwine.schemas.messages.job_control import Answer, Results, RoundInput
from opentwine.schemas.pool import EntitlementSpec
from opentwine.schemas.settings import Settings
from opentwine.schemas.taskcontrol import Response
from opentwine.schemas.views.maintenance import DrainHosts, Extend
from opentwine.store.broker import health, hosts
from opentwine.store.broker.fleet_cache import FleetCache
from opentwine.store.views import hosts as host_views
from opentwine.store.views import maintenance as views
from support.procedures import Procedures
from support.waiting import wait_until

VOLUME = {"volumes": {"data": {"path": "/data"}}}
APART = {"placement": {"max_per_host": 1}}
LATER = "2100-01-01T00:00:00Z"


class Region:
    """Hosts a1, a2, b1, b2, c1 and c2, in the data centers a, b and c."""

    def __init__(self, database):
        self.database, self.run, self.fleet = database, database.run, FleetCache()
        self.settings = Settings(database_url="")
        # The action that each host was last asked to run, and how those actions have ended.
        self.actions, self.outcomes, self._ticks = {}, {}, itertools.count(step=10_000)
        self.procedures = Procedures(lambda: next(self._ticks), self._run_step, self._on_host)
        self.add_hosts("a1", "a2", "b1", "b2", "c1", "c2")
        self.sql("UPDATE hosts SET actions = '{fix}'")

    def add_hosts(self, *names):
        size = {"kind": "inventory", "cpu_milli": 4000, "memory": 2**34, "disk": 2**40}
        facts = [HostFacts(name=n, datacenter=n[0], power_domain="p", **size) for n in names]
        self.run(hosts.import_hosts, facts, "test")

    def sql(self, statement):
        return self.run(lambda tx: tx.execute(statement))

    def query(self, query):
        return self.run(lambda tx: tx.tuples(query))

    def job(self, name, on=None, **fields):
        """`on` names the only hosts that are open while it is placed."""
        others = "closed = '' AND NOT name = ANY('{%s}')" % ",".join(on or ())  # noqa: UP031
        if on:
            self.sql(f"UPDATE hosts SET closed = 'test' WHERE {others}")
        spec = JobSpec(name=name, command=["x"], **{"count": len(on or "1")} | fields)
        self.run(job_commands.apply, job_commands.Origin(SYSTEM), spec)
        self.settle()
        self.sql("UPDATE hosts SET closed = '' WHERE closed = 'test'")

    def round(self, job, results=None):
        given = RoundInput(job=job, results=results or Results())
        while job_control.round_for(self.database, self.settings, given).allocate:
            job_control.allocate_for(self.database, self.settings, self.fleet, given)

    def _run_step(self, step, call):
        return step.run(self.database, self.settings, call)

    async def _on_host(self, host, action):
        self.actions[host] = action.id
        state = self.outcomes.get((host, action.id), "running")
        return ActionOutcome(state=state, detail="disk\nfull")

    def look(self):
        """Each procedure goes as far as it can. Every timer counts as run out."""
        for kind, key in self.query("SELECT kind, key FROM outbox WHERE kind LIKE 'maint%%'"):
            self.procedures.signal(kind, key)
        self.procedures.advance("maintenance")
        self.procedures.advance("maintain-host")

    def settle(self):
        """Runs the gate and every maintenance until nothing changes."""
        before, still = None, 0
        while still < 3:
            for (job,) in self.query("SELECT name FROM jobs ORDER BY 1"):
                self.round(job)
            self.look()
            after = self.query("SELECT max(id) FROM events")
            before, still = after, still + 1 if after == before else 0

    def command(self, command, *arguments):
        result = self.run(command, SYSTEM, *arguments, self.settings)
        self.settle()
        return result

    def apply(self, name, names="", **fields):
        return self.command(
            commands.apply, MaintenanceSpec(name=name, hosts=names.split(), **fields)
        )

    def plan(self, names="", **fields):
        spec = MaintenanceSpec(name="m", hosts=names.split(), **fields)
        return self.run(forecast.plan_maintenance, SYSTEM, spec)

    def drain(self, *names, **fields):
        return self.command(commands.drain, DrainHosts(hosts=names, **fields))

    def done(self, name, *names):
        self.command(commands.hand_back, name, names)

    def finish_actions(self, name, state):
        self.outcomes |= dict.fromkeys(self.actions.items(), state)
        self.settle()

    def status(self, name, caller=SYSTEM):
        return self.run(views.maintenance_status, caller, name)

    def turns(self, name):
        return {turn.host: turn.state for turn in self.status(name).hosts}

    def host(self, name):
        return self.run(host_views.host_status, SYSTEM, name)

    def serving(self, job):
        rows = self.query(f"SELECT host FROM tasks WHERE job = '{job}' AND serving ORDER BY 1")
        return [host for (host,) in rows]


@pytest.fixture
def region(database):
    return Region(database)


def test_notice_comes_at_once_and_hosts_go_by_domain_as_a_person_hands_them_back(region):
    region.job("db", on=["a1", "b1"], **VOLUME, **APART)
    region.apply("m", "a1 a2 b1", max_parallel=3)
    assert region.turns("m") == {"a1": "away", "a2": "away", "b1": "waiting"}
    assert [hold.phase for hold in region.host("b1").holds] == ["notice"]
    assert (region.host("a1").state, region.serving("db")) == ("maintenance", ["b1"])
    assert region.status("m").needs_person

    with pytest.raises(Conflict, match=r"b1 \(waiting\), c1 \(not one of its hosts\)"):
        region.done("m", "a1", "b1", "c1")
    region.done("m", "a2")
    region.run(commands.hand_back, SYSTEM, "m", [], region.settings)
    region.look()
    assert region.turns("m") == {"a1": "restarting", "a2": "done", "b1": "waiting"}
    region.settle()
    assert region.serving("db") == ["a1"]
    region.done("m")
    assert (region.status("m").state, region.serving("db")) == ("done", ["a1", "b1"])


def test_ending_one_of_two_holds_on_a_host_leaves_the_other(region):
    region.job("db", on=["a1"], **VOLUME)
    region.apply("m", "a1")
    assert region.drain("a1") == region.drain("a1") == "drain-1"
    region.done("m")
    assert (region.status("m").state, region.host("a1").state) == ("done", "drained")
    assert region.serving("db") == []

    region.apply("again", "a1")
    region.command(commands.undrain, ["a1"])
    assert (region.host("a1").state, region.serving("db")) == ("maintenance", [])
    region.command(commands.cancel, "again")
    assert (region.host("a1").state, region.serving("db")) == ("healthy", ["a1"])


def test_two_drains_of_hosts_without_agents_share_one_budget(region):
    region.job("db", on=["a1", "b1"], **VOLUME, **APART)
    region.drain("a1")
    assert "the budget is used up" in region.status(region.drain("b1")).reason
    assert region.serving("db") == ["b1"]


def test_a_task_that_lands_on_a_host_as_it_is_judged_empty_is_seen(region):
    region.apply("m", "a1", start=LATER)
    region.sql(
        "UPDATE maintenances SET starts_at = 1; UPDATE hosts SET closed = 'x' WHERE name > 'a1'"
    )
    region.run(job_commands.apply, job_commands.Origin(SYSTEM), JobSpec(name="late", command=["x"]))
    given = RoundInput(job="late")
    job_control.round_for(region.database, region.settings, given)
    looking = threading.Thread(target=region.look)
    with region.database.transaction() as tx:
        job_control._allocate(tx, region.settings, region.fleet, given)
        assert tx.values("SELECT host FROM placements") == ["a1"]
        looking.start()
        wait_until(lambda: region.query("SELECT FROM pg_locks WHERE NOT granted"))
    looking.join()
    assert region.turns("m") == {"a1": "draining"}
    region.settle()
    assert region.turns("m") == {"a1": "away"}
    assert region.host("a1").tasks == []


def test_overlapping_maintenances_queue_and_others_do_not(region):
    region.apply("next-year", "a1", start=LATER)
    region.apply("first", "a1 a2")
    region.apply("second", "a2 b1")
    region.apply("apart", "c1")
    states = [region.status(name).state for name in ("next-year", "first", "second", "apart")]
    assert states == ["scheduled", "running", "queued", "running"]
    assert "waits for maintenance first" in region.status("second").reason
    region.command(commands.cancel, "first")
    assert region.turns("second") == {"a2": "away", "b1": "waiting"}


def test_a_selector_is_read_again_at_the_start(region):
    region.apply("m", selector={"datacenter": "a"}, start=LATER, duration="0s")
    region.add_hosts("a3", "b3")
    region.sql("UPDATE maintenances SET starts_at = 1")
    region.settle()
    assert region.turns("m") == dict.fromkeys(["a1", "a2", "a3"], "done")


def test_an_unchanged_file_does_nothing_and_a_running_one_changes_only_its_pace(region):
    assert [region.apply("m", "a1 a2") for _ in "12"] == ["create", "none"]
    with pytest.raises(Conflict, match="under way"):
        region.apply("m", "a1 b1")
    assert region.apply("m", "a1 a2", max_parallel=2) == "update"
    assert region.status("m").counts == {"away": 2}
    region.done("m")
    assert region.apply("m", "a1 a2", max_parallel=2) == "none"
    assert region.apply("m", "b1") == "create"
    assert region.turns("m") == {"b1": "away"}


@pytest.mark.parametrize(
    ("fields", "says"),
    [
        ({"names": "a1 zz"}, "there is no host zz"),
        ({"selector": {"rack": "r'9"}}, "no host has rack=r'9"),
        ({"names": "a1", "run": "format"}, "format is not defined on a1. a1 has: fix"),
        ({"names": "a1", "deadline": "2001-01-01T00:00:00Z"}, "has passed"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(region, fields, says):
    with pytest.raises(BadInput, match=says):
        region.apply("m", **fields)
    assert region.query("SELECT FROM drain_requests") == []


def test_the_first_host_is_chosen_once_the_controller_has_said_which_goes_last(region):
    region.job("db", on=["a1", "b1"], controller={"name": "c"}, **APART)
    region.apply("m", "a1 a2 b1")
    assert set(region.turns("m").values()) == {"waiting"}

    ((sequence,),) = region.query("SELECT sequence FROM jobs")
    ((leader,),) = region.query("SELECT index FROM tasks WHERE host = 'a1'")
    answer = Answer(sequence=sequence, response=Response(ack=[], last=[leader, -1, 2**70]))
    region.round("db", Results(answer=answer))
    region.settle()
    assert region.turns("m") == {"a1": "waiting", "a2": "waiting", "b1": "draining"}


def test_a_deadline_overrules_a_controller_within_max_parallel_and_not_while_paused(region):
    region.job("db", on=["a1", "a2"], controller={"name": "absent"}, **VOLUME, **APART)
    region.apply("m", "a1 a2", deadline="1d")
    assert "to say which tasks go last" in region.status("m").reason
    region.sql("UPDATE maintenances SET began_at = began_at - 10")
    region.settle()
    assert "db/" in region.status("m").reason and "controller absent" in region.status("m").reason
    team = Caller("t", "team", "operator", entitlement="other")
    assert "db/" not in region.status("m", team).model_dump_json()

    region.command(commands.pause, "m")
    region.apply("m", "a1 a2", deadline="0s")
    assert region.serving("db") == ["a1", "a2"]
    region.command(commands.resume, "m")
    assert region.serving("db") == ["a2"]
    assert len(region.query("SELECT FROM events WHERE kind = 'operations.forced'")) == 1

    region.command(commands.extend, "m", Extend(deadline="1h"))
    region.done("m")
    assert region.turns("m") == {"a1": "done", "a2": "draining"}
    assert region.serving("db") == ["a1", "a2"]


def test_a_volume_blocks_its_hosts_retirement_past_the_deadline_and_no_other_hosts(region):
    region.job("db", on=["a1"], **VOLUME)
    region.job("web", on=["a2"])
    region.apply("m", selector={"datacenter": "a"}, impact="host_loss", deadline="0s")
    assert region.turns("m") == {"a1": "draining", "a2": "retired"}
    assert "tw job replace db --task 0 --discard-volume" in region.status("m").reason
    with pytest.raises(Conflict, match="not movable"):
        region.run(retirement.retire_host, SYSTEM, "a1")

    region.run(job_commands.run, SYSTEM, "db", job_rules.replace, 0, True)
    region.settle()
    assert (region.status("m").state, region.host("a1").state) == ("done", "retired")
    used = {*region.serving("db"), *region.serving("web")}
    assert used and not used & {"a1", "a2"}
    assert region.query("SELECT hosts_used FROM entitlements") == [(len(used),)]


def test_a_task_with_nowhere_to_go_stops_in_place_unless_its_state_would_be_lost(region):
    region.job("web", count=6, **APART)
    region.apply("wipe", "a1", impact="full_state")
    assert len(region.serving("web")) == 6
    assert "cannot be placed" in region.status("wipe").reason
    region.command(commands.cancel, "wipe")
    region.apply("reboot", "a1")
    wait_until(lambda: region.settle() or region.turns("reboot") == {"a1": "away"})
    assert len(region.serving("web")) == 5


def test_a_lost_host_goes_last_and_is_not_handed_over_until_it_is_fenced(region):
    region.run(health.set_state, ["a1"], "lost", "test")
    region.apply("m", "a1 b1", impact="host_loss")
    assert region.turns("m") == {"a1": "draining", "b1": "retired"}
    assert "cannot be confirmed empty" in region.status("m").reason
    region.run(health.fence, SYSTEM, "a1")
    region.settle()
    assert region.status("m").counts == {"retired": 2}


def test_retiring_a_fenced_host_frees_its_entitlement_and_a_busy_one_is_refused(region):
    region.job("web", on=["a1"])
    with pytest.raises(Conflict, match="--impact host_loss"):
        region.run(retirement.retire_host, SYSTEM, "a1")
    region.run(health.fence, SYSTEM, "a1")
    region.run(retirement.retire_host, SYSTEM, "a1")
    assert (region.host("a1").state, region.host("a1").entitlement) == ("retired", None)
    region.settle()
    assert region.serving("web") not in ([], ["a1"])
    assert region.query("SELECT hosts_used FROM entitlements") == [(1,)]


def test_an_entitlement_that_keeps_its_idle_hosts_does_not_keep_a_retired_one(region):
    region.run(entitlements.apply_entitlement, SYSTEM, EntitlementSpec(name="default", lend={}))
    region.job("web", on=["a1"])
    region.drain("a1", impact="host_loss")
    assert (region.host("a1").state, region.host("a1").entitlement) == ("retired", None)
    assert region.query("SELECT hosts_used FROM entitlements") == [(1,)]


def test_failed_actions_halt_the_wave_until_it_is_resumed_with_a_new_try(region):
    region.apply("m", "a1 a2 b1", run="fix", max_parallel=3)
    first = dict(region.actions)
    with pytest.raises(Conflict, match="runs fix"):
        region.done("m", "a1")
    region.finish_actions("m", "failed")
    assert region.turns("m") == {"a1": "failed", "a2": "failed", "b1": "waiting"}
    assert region.status("m").state == "halted" and "disk full" in region.status("m").reason

    region.done("m", "a1")
    assert region.turns("m") == {"a1": "done", "a2": "failed", "b1": "waiting"}
    region.command(commands.resume, "m")
    assert [host for host, id in region.actions.items() if id != first[host]] == ["a2"]
    for _ in range(2):
        region.finish_actions("m", "succeeded")
    assert region.status("m").counts == {"done": 3}


def test_hosts_that_hold_each_others_budgets_take_turns(region):
    full = {"resources": {"cpu": 2}, **APART}
    region.job("filler", on=["b1", "b2", "c1", "c2"], resources={"cpu": 4})
    region.job("x", on=["a1", "a2"], **full)
    region.job("y", on=["a1", "a2"], **full)
    # Each job stops its task 0 first. These are on different hosts.
    first = dict(region.query("SELECT job, host FROM tasks WHERE index = 0"))
    if first["x"] == first["y"]:
        for table in ("tasks", "placements"):
            region.sql(f"UPDATE {table} SET index = 11 - index WHERE job = 'y'")
    look, seen = region.look, set()

    def look_and_record():
        look()
        query = "SELECT stops_allowed FROM drain_requests WHERE phase = 'draining' ORDER BY 1"
        seen.add(tuple(allowed for (allowed,) in region.query(query)))

    def is_done():
        region.settle()
        return region.status("m").state == "done"

    region.look = look_and_record
    region.apply("m", "a1 a2", max_parallel=2, duration="0s")
    wait_until(is_done)
    # Both hosts drained at once, but only one at a time could stop its tasks.
    assert (False, True) in seen and (True, True) not in seen
    assert region.serving("x") == region.serving("y") == ["a1", "a2"]


def test_the_plan_tells_what_moves_what_cannot_and_what_a_deadline_could_break(region):
    region.job("db", on=["a1", "b1"], **VOLUME, **APART)
    region.job("web", on=["a1", "a2"], resources={"cpu": 3})
    before = region.query("SELECT * FROM hosts ORDER BY name")

    plan = region.plan("a1 a2")
    assert [(j.job, j.move, j.stop_in_place) for j in plan.jobs] == [("db", 0, 1), ("web", 2, 0)]
    assert plan.fits and not any(job.at_risk for job in plan.jobs)
    db, web = region.plan("a1 a2", max_parallel=2, deadline="1h").jobs
    assert not db.at_risk and "2 task(s) could be down at once" in web.at_risk

    plan = region.plan("a1 a2 b2 c1 c2", impact="host_loss", deadline="1h")
    db, web = plan.jobs
    assert len(db.cannot_move) == 1 and "nowhere to start again" in db.at_risk
    assert web.no_room and not plan.fits
    assert region.query("SELECT * FROM hosts ORDER BY name") == before
    assert region.query("SELECT FROM drain_requests UNION ALL SELECT FROM maintenances") == []


def test_the_plan_says_that_tasks_with_volumes_move_where_the_gate_then_moves_them(region):
    region.job("db", on=["a1"], count=2, volumes={"data": {"path": "/data", "movable": True}})
    (effect,) = region.plan("a1").jobs
    assert (effect.move, effect.stop_in_place) == (2, 0)
    region.apply("m", "a1")
    assert "a1" not in region.serving("db") and region.serving("db")


def test_the_plan_does_not_promise_the_same_room_to_two_jobs(region):
    for job, host in (("x", "a1"), ("y", "a2")):
        region.job(job, on=[host], resources={"cpu": 3})
    assert region.plan("a1 a2 b1 b2", impact="host_loss").fits
    assert not region.plan("a1 a2 b1 b2 c1", impact="host_loss").fits
