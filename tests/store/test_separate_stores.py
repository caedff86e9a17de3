"""Shards with databases of their own, on the real store and gate."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from unittest import mock

import pytest
from pydantic import SecretStr
from sqlmodel import SQLModel

from opentwine.activities import (
    adoption,
    autoscaling,
    entitlements,
    exchange,
    heartbeats,
    job_commands,
    maintenance_commands,
    store_moves,
)
from opentwine.activities.context import Control
from opentwine.activities.scheduled import Scheduled
from opentwine.activities.shards import finish_move
from opentwine.planning import jobs as commands
from opentwine.schemas.access import SYSTEM
from opentwine.schemas.errors import Conflict, Unavailable
from opentwine.schemas.job import JobSpec
from opentwine.schemas.messages.agent_api import Description, Heartbeat, LaunchRequest
from opentwine.schemas.messages.steps import StepCall
from opentwine.schemas.views.maintenance import DrainHosts
from opentwine.schemas.views.metrics import Push
from opentwine.schemas.views.recovery import StrayChoice
from opentwine.store.broker import health, host_state
from opentwine.store.directory import homes, recovery
from opentwine.store.shard import (
    discovery,
    job_changes,
    job_state,
    launches,
    metrics,
    region_copies,
    restore,
    secrets,
    transfer,
)
from opentwine.store.views import discovery as services
from opentwine.store.views import images, rollouts, vitals
from opentwine.store.views import jobs as job_views
from opentwine.store.views import secrets as secret_views
from support.split_region import SplitRegion, three_databases
from support.waiting import wait_until

KEY = SecretStr("k" * 43)
WHOLE_HOST = {"resources": {"cpu": 10}}
MOVE = [
    store_moves.freeze_jobs,
    store_moves.copy_to_new_database,
    store_moves.switch_directory,
    store_moves.delete_from_old_database,
    store_moves.refresh_new_database,
    store_moves.unfreeze_jobs,
]


@pytest.fixture
def region(new_database, monkeypatch, tmp_path):
    with three_databases(new_database) as database:
        region = SplitRegion(database, monkeypatch, tmp_path)
        region.add_hosts(4)
        region.entitle("shop", "shard-2")
        region.entitle("bank", "shard-3")
        yield region


def command(region, job, what, *arguments):
    region.run(job_commands.run, SYSTEM, job, what, *arguments)


def jobs_in(region, store):
    return region.database.stores[store].run(
        lambda tx: tx.values("SELECT name FROM jobs ORDER BY 1")
    )


def attempts(region, job):
    return [(task.host, task.generation) for task in region.status(job).tasks]


def listed(region, view, **filters):
    def read(tx):
        found, page = [], view(tx, SYSTEM, limit=2, **filters)
        while found := found + page.items:
            if page.next is None:
                break
            after = int(page.next) if page.next.isdecimal() else page.next
            page = view(tx, SYSTEM, limit=2, after=after, **filters)
        return found, sorted(tx.group.missing)

    return region.run(read)


def test_each_job_is_in_its_shards_database_and_the_region_lists_them_all(region):
    for name, team in [
        ("a", "bank"),
        ("b", "shop"),
        ("c", "default"),
        ("d", "bank"),
        ("e", "shop"),
    ]:
        region.submit(name, entitlement=team)
        region.run(job_commands.set_secrets, SYSTEM, KEY, team, {name: "value"})
    region.settle()
    assert [jobs_in(region, store) for store in region.database.stores] == [
        ["c"],
        ["b", "e"],
        ["a", "d"],
    ]
    jobs, missing = listed(region, job_views.list_jobs)
    assert ([(job.name, job.state) for job in jobs], missing) == (
        [(n, "running") for n in "abcde"],
        [],
    )
    assert [each.job for each in listed(region, rollouts.list_rollouts)[0]] == list("edcba")
    assert [each.name for each in listed(region, secret_views.list_secrets)[0]] == list("adcbe")
    assert [(each.jobs, each.healthy) for each in region.run(job_views.job_totals, SYSTEM)] == [
        (5, 5)
    ]
    assert (region.entitlement("bank").jobs, region.entitlement("bank").cpu_used) == (2, 2000)
    assert [task.job for task in region.host(region.places("a")[0]).tasks] == ["a", "d"]
    assert len(region.events("rollout.succeeded")) == 5


def test_a_host_that_one_shard_empties_goes_to_the_other(region):
    region.apply("web", entitlement="shop", count=4, **WHOLE_HOST)
    region.apply("vault", entitlement="bank", **WHOLE_HOST)
    assert "4 belong to other entitlements" in region.status("vault").waiting
    command(region, "web", commands.scale, 3)
    region.until(lambda: region.places("vault"))
    assert sorted(region.places("web") + region.places("vault")) == region.hosts


def test_with_one_database_down_the_other_shards_work_and_lists_say_what_is_missing(region):
    region.apply("vault", entitlement="bank", ports={"http": "auto"})
    region.apply("web", entitlement="shop", count=2)
    with region.down("shard-3"):
        region.apply("web", entitlement="shop", count=2, command=["run", "2"])
        assert [task.revision for task in region.status("web").tasks] == [2, 2]
        drained = region.places("web")[:1]
        region.run(maintenance_commands.drain, SYSTEM, DrainHosts(hosts=drained), region.settings)
        region.until(lambda: region.host(drained[0]).state == "drained")
        jobs, missing = listed(region, job_views.list_jobs)
        assert ([job.name for job in jobs], missing) == (["web"], ["shard-3"])
        figures = {each.name: each.rows for each in region.run(vitals.of_region)}
        assert figures["shard_database_up"] == [("shard-2", 1), ("shard-3", 0)]
        # A client must keep the endpoints that it has, so it is never told that there are none.
        assert region.run(discovery.endpoints_of, ["vault"]) == []
        for work in (
            lambda: region.status("vault"),
            lambda: region.run(services.list_services, SYSTEM),
        ):
            with pytest.raises(Unavailable, match="shard-3"):
                work()


def test_a_drain_waits_for_a_database_that_is_down_and_has_a_task_on_the_host(region):
    region.apply("vault", entitlement="bank")
    (host,) = region.places("vault")
    with region.down("shard-3"):
        region.run(maintenance_commands.drain, SYSTEM, DrainHosts(hosts=[host]), region.settings)
        region.pass_time(6)
        assert region.host(host).state != "drained"
    region.until(lambda: region.host(host).state == "drained")
    assert region.places("vault") not in ([], [host])


def test_a_host_is_lent_to_another_database_and_recalled_by_its_deadline(region):
    region.define("fast", 1111)
    region.define("bulk", 2222)
    region.entitle("shop", profile="fast", lend={"recall_deadline": "5s"})
    region.entitle("research", "shard-3", profile="bulk", opportunistic=True)
    region.apply("web", entitlement="shop", count=4, **WHOLE_HOST)
    command(region, "web", commands.scale, 3)
    stubborn = {"type": "batch", "controller": {"name": "own"}, "stop": {"timeout": "1s"}}
    region.submit("train", entitlement="research", **stubborn, **WHOLE_HOST)
    region.until(lambda: region.places("train"))
    (host,) = region.where("owner = 'shop' AND lent_to = 'research'")
    assert region.starts[-1] == ("train", host, 2222)

    region.controller = lambda request: []
    command(region, "web", commands.scale, 4)
    region.until(lambda: region.places("web") == region.hosts)
    assert (region.starts[-1], region.places("train")) == (("web", host, 1111), [])


def test_reports_that_a_database_missed_are_asked_for_again(region):
    region.apply("vault", entitlement="bank")
    (task,) = region.status("vault").tasks
    crashed = {"job": "vault", "index": 0, "generation": task.generation, "state": "backoff"}
    beat = Heartbeat(
        host=task.host, agent_id=task.host, boot_id="1", attempts=[crashed | {"serial": 99}]
    )
    asked = f"SELECT host FROM beats WHERE boot_id = '{recovery.UNCONFIRMED}'"
    with region.down("shard-3"):
        assert region.run(heartbeats.record_reports, [beat])
        region.exchange()
        assert region.sql(asked) == []
    region.skip(2)
    region.exchange()
    assert region.sql(asked) == [(task.host,)]


def state_in_shard_2(region, host):
    query = "SELECT state FROM hosts WHERE name = %(host)s"
    return region.database.stores["shard-2"].run(lambda tx: tx.value(query, host=host))


def test_no_task_fails_over_from_a_host_that_is_lost_only_in_the_shards_copy(region):
    region.apply("web", entitlement="shop", count=2, placement={"max_per_host": 1})
    host = region.places("web")[0]
    region.run(health.set_state, [host], "lost", "it was silent")
    region.exchange()
    region.run(health.set_state, [host], "healthy", "it is back")
    assert state_in_shard_2(region, host) == "lost"
    region.run_job("web")
    assert region.sql("SELECT kind FROM operations WHERE cause = 'failure'") == []


def test_a_task_counts_as_down_before_the_shard_has_copied_its_hosts_silence(region):
    region.apply("web", entitlement="shop", count=2, placement={"max_per_host": 1})
    host = region.places("web")[0]
    region.run(health.set_state, [host], "suspect", "it is silent")
    assert state_in_shard_2(region, host) == "healthy"
    state = region.database.stores["shard-2"].run(job_state.load, "web")
    assert [state.tasks[index].host for index in state.down()] == [host]


def test_a_host_that_overtakes_every_report_is_still_copied(region, monkeypatch):
    region.apply("web", entitlement="shop")
    (host,), prepare = region.places("web"), exchange.prepare_reports

    def overtaken(database):
        reports = prepare(database)
        region.run(host_state.raise_epochs, [host])
        return reports

    monkeypatch.setattr(exchange, "prepare_reports", overtaken)
    region.run(health.set_state, [host], "suspect", "it is silent")
    exchange.exchange_hosts(region.database.stores["shard-2"])
    assert state_in_shard_2(region, host) == "suspect"


def test_an_event_is_forwarded_once_though_the_shards_commit_is_lost(region):
    own = region.database.stores["shard-2"]
    own.run(lambda tx: tx.record("test", "once"))
    with suppress(KeyError), own.transaction() as tx:
        region_copies.forward_events(tx)
        tx.region.connection.commit()
        raise KeyError
    region.exchange()
    assert region.events("test") == ["once"]


def test_restoring_one_shards_database_pauses_the_region_and_its_strays_are_adopted(region):
    own = region.database.stores["shard-2"]
    exchange.copy_the_rest(own)
    region.apply("web", entitlement="shop")
    (task,) = region.status("web").tasks
    wanted = {"index": 0, "generation": task.generation}
    asked = LaunchRequest(host=task.host, agent_id=task.host, job="web", attempts=[wanted])
    (launch,) = region.run(launches.launches_for, None, asked)

    # The dump is older than the job.
    own.run(transfer.delete, ["web"])
    own.run(lambda tx: tx.execute("UPDATE entitlements SET cpu_used = 0, memory_used = 0"))
    own.run(lambda tx: tx.execute("UPDATE lineage SET mark = 'elsewhere'"))
    own.run(exchange.report_every_host)
    exchange.copy_the_rest(own)
    assert "the database of shard-2 was restored" in region.run(restore.status, SYSTEM).reason
    region.submit("vault", entitlement="bank")
    exchange.copy_the_rest(region.database.stores["shard-3"])
    region.run_job("vault")
    assert "paused after a restore" in region.status("vault").waiting

    running = wanted | {"job": "web", "state": "running", "healthy": True, "serial": 99}
    told = Description.model_validate(launch, from_attributes=True)
    beat = Heartbeat(
        host=task.host,
        agent_id=task.host,
        boot_id="1",
        full=True,
        attempts=[running],
        descriptions=[told],
    )
    region.run(heartbeats.record_reports, [beat])
    region.exchange()
    assert region.host(task.host).closed and len(region.host(task.host).strays) == 1
    assert region.run(adoption.adopt, SYSTEM, StrayChoice(all=True), 3600).undecided == 0
    region.check_books()
    assert attempts(region, "web") == [(task.host, task.generation)]
    assert region.where("owner = 'shop' AND closed = ''") == [task.host]


def test_a_lost_host_fails_over_in_a_shards_own_database(region):
    region.apply("web", entitlement="shop")
    (host,) = region.places("web")
    region.lose(host)
    region.until(lambda: region.places("web") not in ([], [host]))
    region.run(health.fence, SYSTEM, host)
    region.until(lambda: region.host(host).entitlement is None)


@pytest.mark.parametrize("team", ["default", "shop"])
def test_a_whole_fleet_job_runs_on_every_shards_hosts_and_leaves_a_drained_one_last(region, team):
    region.apply("vault", entitlement="bank", resources={"cpu": 9}, controller={"name": "own"})
    everywhere = {"type": "system", "placement": {"whole_fleet": True}, "entitlement": team}
    region.apply("logs", **everywhere)
    assert region.places("logs") == region.hosts
    region.apply("big", entitlement="bank", **WHOLE_HOST)
    assert "4 lack CPU" in region.status("big").waiting

    region.controller, (host,) = lambda request: [], region.places("vault")
    region.run(maintenance_commands.drain, SYSTEM, DrainHosts(hosts=[host]), region.settings)
    region.pass_time(6)
    assert region.places("logs") == region.hosts
    region.controller = lambda request: [op.id for op in request.pending]
    region.until(lambda: region.host(host).state == "drained")
    assert host not in region.places("logs") + region.places("vault")
    region.add_hosts(1)
    region.until(lambda: "host-5" in region.places("logs"))


@pytest.mark.parametrize("team", ["default", "shop"])
@pytest.mark.parametrize("order", [("logs", "vault"), ("vault", "logs")])
def test_two_databases_cannot_both_take_a_hosts_last_core_between_reports(region, team, order):
    region.apply("vault", entitlement="bank", count=4, resources={"cpu": 9})
    everywhere = {"type": "system", "placement": {"whole_fleet": True}}
    region.submit("logs", entitlement=team, **everywhere)
    region.submit("vault", entitlement="bank", count=4, update={"max_unavailable": 4}, **WHOLE_HOST)
    for job in order:
        region.run_job(job)
    booked = Counter()
    for host, cpu in region.sql("SELECT host, cpu FROM placements"):
        booked[host] += cpu
    assert booked == dict.fromkeys(region.hosts, 10_000)


def test_a_reference_follows_a_job_in_another_database(region):
    region.apply("web", entitlement="shop", env={"DB": "${jobs.db.address}:${jobs.db.ports.sql}"})
    assert "waits for job db" in region.status("web").waiting
    region.apply("db", entitlement="bank", ports={"sql": 5432})
    assert len(first := attempts(region, "web")) == 1 and region.places("web")
    with region.down("shard-3"):
        command(region, "web", commands.pause)
        command(region, "web", commands.resume)
        region.settle()
        assert attempts(region, "web") == first
    region.apply("db", entitlement="bank", ports={"sql": 5433})
    assert attempts(region, "web") != first and region.places("web")


def test_a_name_belongs_to_one_database_until_its_job_is_deleted(region):
    region.apply("web", entitlement="shop")
    for team in ("bank", "default"):
        with pytest.raises(Conflict, match="taken by a job of another entitlement"):
            region.submit("web", entitlement=team)
    command(region, "web", commands.delete, False)
    region.settle()
    region.apply("web", entitlement="bank")
    assert (region.status("web").revision, jobs_in(region, "shard-2")) == (1, [])


@pytest.mark.parametrize(
    ("team", "target"), [("default", "shard-2"), ("shop", "shard-1"), ("shop", "shard-3")]
)
def test_a_move_that_starts_again_after_each_step_restarts_no_task(region, team, target):
    region.entitle("till", share=team)
    region.run(job_commands.set_secrets, SYSTEM, KEY, team, {"token": "value"})
    region.apply(
        "web", entitlement=team, count=2, secrets={"token": {"env": "TOKEN"}}, **WHOLE_HOST
    )
    region.apply("db", entitlement="till", volumes={"data": {"path": "/data"}})
    before, owned = [attempts(region, job) for job in ("web", "db")], region.where("owner != ''")

    region.move(team, target)
    region.forget_signals("shard-migration")
    for reached in range(1, len(MOVE) + 1):
        with pytest.raises(Unavailable, match="being moved"):
            region.exchange()
            command(region, "web", commands.scale, 1)
        for step in MOVE[:reached]:
            region.run_step(step, StepCall(kind=None, key=team))
            region.beat_in_full()
        region.pass_time(0 if reached < len(MOVE) else 3)
        assert region.where(f"owner = '{team}'") == owned
        assert [job.name for job in listed(region, job_views.list_jobs)[0]] == ["db", "web"]
        assert [attempts(region, job) for job in ("web", "db")] == before

    home = region.database.of_shard(target)
    assert [jobs_in(region, name) for name in region.database.stores if name != home.store] == [
        [],
        [],
    ]
    assert home.run(secrets.read_secret, KEY, team, "token", 1) == "value"
    command(region, "web", commands.scale, 1)
    region.settle()
    assert (len(region.places("web")), region.entitlement(team).hosts_used) == (1, 2)


def report_of(task, *others):
    running = {"job": "web", "index": 0, "generation": task.generation, "state": "running"}
    running |= {"healthy": True, "serial": 999}
    return Heartbeat(
        host=task.host,
        agent_id=task.host,
        boot_id="1",
        full=True,
        serial=1000,
        attempts=[running, *(running | each for each in others)],
        newest_order={"job": "web", "index": 0, "generation": task.generation},
    )


def report_of_a_fenced_host(region, team):
    region.apply("web", entitlement=team, on_host_lost="wait")
    (task,) = region.status("web").tasks
    region.lose(task.host)
    region.run(health.fence, SYSTEM, task.host)
    return report_of(task).model_copy(update={"agent_id": "old"})


def test_a_check_in_does_not_confirm_a_job_whose_database_is_down(region):
    beat = report_of_a_fenced_host(region, "shop")
    region.until(lambda: region.places("web") not in ([], [beat.host]))
    with region.down("shard-2"):
        (reply,) = region.run(heartbeats.record_reports, [beat]).values()
    assert (reply.tear_down, reply.unconfirmed) == ([], ["web"])
    (reply,) = region.run(heartbeats.record_reports, [beat]).values()
    assert ([each.job for each in reply.tear_down], reply.unconfirmed) == (["web"], [])


def check_in_during(region, tx, threads, beat):
    """Returns the check-in once it has ended, or waits for a lock."""
    blocked = "SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock' "
    blocked += "AND datname = current_database()"
    check_in = threads.submit(region.run, heartbeats.record_reports, [beat])
    store = region.database.stores[tx.store]
    wait_until(lambda: check_in.done() or store.run(lambda other: other.value(blocked)))
    return check_in


@pytest.mark.parametrize("team", ["default", "shop"])
def test_a_fenced_host_that_checks_in_during_a_round_learns_what_that_round_moved(
    region, monkeypatch, team
):
    beat, save, check_ins = report_of_a_fenced_host(region, team), job_changes.save, []

    def check_in_and_then_save(tx, changes):
        if changes.after.cleanups and not check_ins:
            check_ins.append(check_in_during(region, tx, threads, beat))
        save(tx, changes)

    monkeypatch.setattr(job_changes, "save", check_in_and_then_save)
    with ThreadPoolExecutor(1) as threads:
        region.until(lambda: check_ins)
    (reply,) = check_ins[0].result().values()
    assert [each.job for each in reply.tear_down] == ["web"]


@pytest.mark.parametrize("team", ["default", "shop"])
def test_a_round_never_sees_a_host_as_back_without_what_it_has_reported(region, monkeypatch, team):
    region.apply("web", entitlement=team)
    (task,) = region.status("web").tasks
    region.run(health.set_state, [task.host], "suspect", "a test says so")
    beat, load = report_of(task), job_state.load_surroundings
    beat.attempts[0].healthy = False

    def check_in_and_then_load(tx, *arguments, **options):
        check_in_during(region, tx, threads, beat)
        load(tx, *arguments, **options)

    region.exchange()
    monkeypatch.setattr(job_state, "load_surroundings", check_in_and_then_load)
    with ThreadPoolExecutor(1) as threads:
        state = region.run(lambda tx: job_state.load(homes.of_job(tx, "web"), "web"))
    assert state.down() == [0]


def test_a_stray_stays_known_through_a_move(region):
    region.apply("web", entitlement="shop")
    beat = report_of(region.status("web").tasks[0], {"index": 7})
    region.move("shop", "shard-1")
    for step in MOVE[:3]:
        region.run(heartbeats.record_reports, [beat])
        region.run_step(step, StepCall(kind=None, key="shop"))
    region.run_step(store_moves.delete_from_old_database, StepCall(kind=None, key="shop"))
    assert region.sql("SELECT index FROM strays") == [(7,)]


def move_after_the_next_lookup(region, monkeypatch):
    steps, look_up = iter(MOVE[:4]), homes.stores_of
    region.move("shop", "shard-3")

    def look_up_and_then_move(tx, names):
        found = look_up(tx, names)
        for step in steps if names else ():
            region.run_step(step, StepCall(kind=None, key="shop"))
        return found

    monkeypatch.setattr(homes, "stores_of", look_up_and_then_move)


@pytest.mark.parametrize("full", [False, True])
def test_a_report_that_a_move_overtakes_is_written_to_the_new_database(region, monkeypatch, full):
    region.apply("web", entitlement="shop")
    beat = report_of(region.status("web").tasks[0]).model_copy(update={"full": full})
    move_after_the_next_lookup(region, monkeypatch)
    region.run(heartbeats.record_reports, [beat])
    assert region.sql("SELECT serial FROM attempts") == [(999,)]
    assert region.sql("SELECT job FROM strays") == []
    assert region.sql("SELECT FROM events WHERE kind IN ('host.ahead', 'recovery.began')") == []


def test_a_read_of_endpoints_that_a_move_overtakes_still_finds_them(region, monkeypatch):
    region.apply("web", entitlement="shop")
    move_after_the_next_lookup(region, monkeypatch)
    (found,) = region.run(discovery.endpoints_of, ["web"])
    assert len(found.endpoints) == 1


def test_a_command_is_taken_as_soon_as_the_move_has_ended(region):
    region.apply("web", entitlement="shop")
    region.move("shop", "shard-3")
    for step in MOVE:
        region.run_step(step, StepCall(kind=None, key="shop"))
    region.run(finish_move.function, region.settings, "shop", None)
    command(region, "web", commands.pause)
    assert region.sql("SELECT paused FROM jobs") == [(True,)]


def test_default_moves_to_a_database_that_has_a_deleted_entitlements_job(region):
    region.apply("web", entitlement="shop")
    command(region, "web", commands.delete, False)
    region.pass_time(3)
    region.run(entitlements.delete_entitlement, SYSTEM, "shop")
    region.apply("db")
    region.move("default", "shard-2")
    for step in MOVE:
        region.run_step(step, StepCall(kind=None, key="default"))
    assert (jobs_in(region, ""), jobs_in(region, "shard-2")) == ([], ["db", "web"])


def test_a_moved_tag_is_looked_for_in_the_jobs_own_database(region):
    region.submit("web", entitlement="shop", image="nginx:1")
    region.sql("UPDATE revisions SET image_digest = 'sha256:old' RETURNING job")
    spec = JobSpec(name="web", entitlement="shop", image="nginx:1")
    assert region.run(images.pinned_image, SYSTEM, spec, spec.image).digest == "sha256:old"


async def test_the_autoscaler_shows_its_faults_and_passes_over_a_job_that_is_being_moved(region):
    def scale_all():
        control = Control(region.settings, region.database, None, None)
        return Scheduled(control)._scale_page("")

    def push(job):
        region.run(metrics.push, SYSTEM, job, "load", Push(value=300))

    autoscale = {"min": 1, "max": 5, "metric": {"pushed": "load"}, "target": 100}
    for job, team in (("api", "shop"), ("web", "bank")):
        region.apply(job, entitlement=team, autoscale=autoscale)
    push("api")
    push("web")
    with mock.patch.object(autoscaling, "decide", side_effect=KeyError("bug")):
        await scale_all()
    assert "KeyError" in region.status("web").autoscale.reason

    region.move("shop", "shard-1")
    region.exchange()
    await scale_all()
    assert [region.status(job).count for job in ("api", "web")] == [1, 3]
    with pytest.raises(Unavailable, match="being moved"):
        push("api")


def test_a_switch_without_a_copy_is_refused(region):
    region.apply("web", entitlement="shop")
    region.move("shop", "shard-3")
    with pytest.raises(Unavailable, match="whole copy"):
        region.run_step(store_moves.switch_directory, StepCall(kind=None, key="shop"))
    with pytest.raises(Conflict, match="still being moved"):
        region.move("shop", "shard-1")


def test_a_move_takes_every_table_that_names_an_entitlement_or_leaves_it_on_purpose():
    of_the_region = {
        "tokens",
        "events",
        "global_rollouts",
        "host_counts",
        "host_time",
        "shard_moves",
        "subscriptions",
    }
    named = {
        name for name, table in SQLModel.metadata.tables.items() if "entitlement" in table.columns
    }
    assert named - transfer.tables().keys() == of_the_region
