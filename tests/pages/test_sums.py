"""The SQL behind the pages, on fleets and jobs too large to draw one by one."""

import pytest

from opentwine.activities import entitlements
from opentwine.schemas.access import SYSTEM, Caller
from opentwine.schemas.errors import Unauthenticated
from opentwine.schemas.messages.agent_api import Usage
from opentwine.schemas.pool import EntitlementSpec
from opentwine.schemas.views.fleet import Place
from opentwine.store.broker.reservations import count_hosts
from opentwine.store.directory import sign_in_links, tokens
from opentwine.store.views import fleet, host_counts, job_shape, jobs, work
from opentwine.web.pages.fleet_map import paint
from support.tables import table_named


def add_hosts(tx, count, *, per_rack=20):
    """Two data centers of ten-rack power domains. `shop` has the first of every four hosts."""
    tx.execute(
        """INSERT INTO hosts (name, datacenter, power_domain, rack, state, owner, cpu, cpu_used)
        SELECT 'h' || n, 'dc' || 2 * n / %(count)s, 'p' || n / %(per_rack)s / 10,
            'r' || n / %(per_rack)s, CASE n WHEN 7 THEN 'lost' ELSE 'healthy' END,
            CASE mod(n, 4) WHEN 0 THEN 'shop' END, 8000, 2000
        FROM generate_series(0, %(count)s - 1) n""",
        count=count,
        per_rack=per_rack,
    )


def add_job(tx, name, count, *, entitlement="default", waiting_since=None):
    """The first third of its tasks have revision 2. Only task 5 is unhealthy."""
    job = {"name": name, "entitlement": entitlement, "revision": 2, "count": count}
    tx.insert(table_named("jobs"), [job | {"waiting_since": waiting_since}])
    tx.execute(
        """WITH made AS (
            INSERT INTO tasks (job, index, revision, host, generation, attached, serving)
            SELECT %(job)s, n, 1 + (n < %(count)s / 3)::int, 'h' || mod(n, 400), 1, true, true
            FROM generate_series(0, %(count)s - 1) n RETURNING *)
        INSERT INTO attempts (job, index, generation, host, revision, state, healthy)
        SELECT job, index, 1, host, revision, 'running', index != 5 FROM made""",
        job=name,
        count=count,
    )


def test_the_map_is_drawn_in_the_finest_unit_that_fits_and_drills_down_to_hosts(database):
    database.run(add_hosts, 4000)
    whole = database.run(fleet.fleet_map, SYSTEM, Place(), "entitlement")
    assert (whole.unit, len(whole.tiles), whole.hosts) == ("rack", 200, 4000)
    assert whole.categories == {"": 3000, "shop": 1000}
    assert [tile.rack for tile in whole.tiles if tile.troubled] == ["r0"]
    first = paint(whole, "entitlement").places["dc0"]["p0"][None][0]
    assert first.description == "20 hosts, 15 of them free pool, 1 silent"

    rack = database.run(fleet.fleet_map, SYSTEM, Place("dc0", "p0", "r0"), "reserved")
    assert [tile.host for tile in rack.tiles] == [f"h{n}" for n in range(20)]
    assert paint(rack, "reserved").places["dc0"]["p0"]["r0"][0].swatch.code == "25"


def test_the_legend_keeps_its_codes_and_colours_at_every_zoom(database):
    database.run(add_hosts, 400)
    change = "UPDATE hosts SET owner = 'shark' WHERE name = 'h399'"
    database.run(lambda tx: tx.execute(change))
    for name in ("shark", "shop"):
        database.run(entitlements.apply_entitlement, SYSTEM, EntitlementSpec(name=name))

    def swatch_of_shop(place):
        found = database.run(fleet.fleet_map, SYSTEM, place, "entitlement")
        return next(s[:2] for s in paint(found, "entitlement").legend if s.label == "shop")

    style, code = swatch_of_shop(Place())
    assert (code, swatch_of_shop(Place("dc0", "p0", "r0"))) == ("S1", (style, code))


def test_with_too_many_racks_the_map_shows_power_domains(database):
    database.run(add_hosts, 2000, per_rack=1)
    drawn = database.run(fleet.fleet_map, SYSTEM, Place(), "health")
    assert (drawn.unit, len(drawn.tiles)) == ("power_domain", 200)
    assert sum(tile.hosts for tile in drawn.tiles) == 2000


def test_load_and_power_come_from_readings_and_silence_is_not_zero(database):
    with database.transaction() as tx:
        add_hosts(tx, 8)
        tx.execute("UPDATE hosts SET idle_watts = 100, peak_watts = 200, datacenter = 'dc'")
        tx.insert(
            table_named("power_readings"), [{"host": "h1", "watts": 190, "measured_at": tx.now}]
        )

    usage = dict.fromkeys(("h0", "h1", "h7"), Usage(cpu_milli=4000))

    def codes(colouring):
        painted = paint(database.run(fleet.fleet_map, SYSTEM, Place(), colouring, usage), colouring)
        return [each.swatch.code for each in painted.places["dc"]["p0"]["r0"]]

    assert codes("load") == ["50", "50", *"······"]
    assert codes("power") == ["75", "95", *"······"]


def test_a_job_of_15000_tasks_is_a_few_hundred_tiles_that_hide_no_sick_task(database):
    database.run(add_hosts, 400)
    database.run(add_job, "big", 15_000)
    grid = database.run(job_shape.task_grid, SYSTEM, "big")
    assert len(grid) <= job_shape.MOST_CELLS + 1
    assert sum(sum(cell.states.values()) for cell in grid if cell.revision == 2) == 5000
    assert [(c.first, c.last) for c in grid if "unhealthy" in c.states] == [(0, 49)]
    spread = database.run(job_shape.spread, SYSTEM, "big")
    assert [(row.datacenter, row.racks, row.hosts) for row in spread] == [
        ("dc0", 10, 200),
        ("dc1", 10, 200),
    ]
    assert sum(row.tasks for row in spread) == 15_000


def test_waits_are_oldest_first_and_a_team_counts_only_its_own(database):
    with database.transaction() as tx:
        add_job(tx, "new", 2, waiting_since=300)
        add_job(tx, "old", 3, waiting_since=100)
        add_job(tx, "till", 4, entitlement="shop", waiting_since=200)
    waits = database.run(work.longest_waits, SYSTEM, 2)
    assert [(each.name, each.of) for each in waits] == [("old", 3), ("till", 3)]
    shop = Caller("id", "someone", "operator", "shop")
    assert [(each.name, each.of) for each in database.run(work.longest_waits, shop, 2)] == [
        ("till", 1)
    ]
    assert [(each.jobs, each.tasks) for each in database.run(jobs.job_totals, shop)] == [(1, 4)]


def test_an_entitlements_history_has_what_it_held_and_lent_at_each_time(database):
    with database.transaction() as tx:
        for ago, hosts in ((50 * 86400, 9), (40 * 86400, 2), (1790, 5)):
            at = tx.now - ago
            row = {"entitlement": "shop", "minute": int(at // 60), "hosts": hosts, "at": at}
            tx.insert(table_named("host_counts"), [row])
        loan = {"host": "h", "lender": "shop", "borrower": "research"}
        tx.insert(
            table_named("loans"), [loan | {"started_at": tx.now - 1190, "ended_at": tx.now - 590}]
        )
        tx.insert(table_named("host_time"), [{"entitlement": "shop", "hosts": 5}])
        count_hosts(tx, {"shop": -2})
        history = host_counts.history(tx, SYSTEM, "shop", 3600)
        assert tx.values("SELECT hosts FROM host_counts ORDER BY minute") == [2, 5, 3]
    every_quarter = [(each.held, each.lent) for each in history[::30]]
    assert every_quarter == [(2, 0), (2, 0), (2, 0), (5, 1), (3, 0)]


@pytest.mark.parametrize(
    "spoil",
    ["UPDATE sign_in_links SET expires_at = expires_at - 601", "UPDATE tokens SET revoked_at = 1"],
)
def test_a_link_is_void_after_ten_minutes_or_with_its_token(database, spoil):
    with database.transaction() as tx:
        caller = tokens.authenticate(tx, tokens.create_token(tx, role="reader"))
        good, spoilt = (sign_in_links.make(tx, caller, "/jobs").url[-32:] for _ in range(2))
        assert sign_in_links.redeem(tx, good) == (caller, "/jobs")
        tx.execute(spoil)
    with pytest.raises(Unauthenticated):
        database.run(sign_in_links.redeem, spoilt)
