"""Real parts for tests: PostgreSQL, Temporal and whole dev stacks. See CONTRIBUTING.md.

Fixtures import what they need themselves, so that tests of pure logic start quickly.
"""

import contextlib
import itertools
import os
import secrets
import shutil
import signal

import pytest

_STACKS = pytest.StashKey[list]()
_database_numbers = itertools.count()


def pytest_configure(config):
    config.stash[_STACKS] = []
    # Under nohup or `&` these are ignored, which children would inherit. A handler they do not.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if not hasattr(report, "wasxfail"):
        _forbid_skip(report)
    if report.failed:
        shared = getattr(item, "funcargs", {}).get("stack")
        for each in item.config.stash[_STACKS] + ([shared] if shared else []):
            if hasattr(each, "log_tails"):
                report.sections.append((f"logs in {each.folder}", each.log_tails()))
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = yield
    _forbid_skip(report)
    return report


def _forbid_skip(report):
    if report.skipped and os.environ.get("OPENTWINE_FAIL_ON_SKIP"):
        report.outcome = "failed"
        report.longrepr = f"OPENTWINE_FAIL_ON_SKIP is set. {report.longrepr[2]}"


@pytest.fixture(scope="session")
def claims():
    """`claims.port()` is a free port that no other test or dev stack will be given."""
    from opentwine.workers.dev.claims import Claims

    with contextlib.closing(Claims()) as held:
        yield held


@contextlib.contextmanager
def _running(server):
    try:
        server.start()
        yield server
    finally:
        server.stop()
        shutil.rmtree(server.folder, ignore_errors=True)


@pytest.fixture(scope="session")
def new_postgres(tmp_path_factory, claims):
    """`with new_postgres() as server:` gives a PostgreSQL that no other test uses."""
    from opentwine.workers.dev.postgres import Postgres
    from opentwine.workers.dev.processes import Processes

    def new():
        folder, password = tmp_path_factory.mktemp("postgres"), secrets.token_hex()
        server = Postgres(
            Processes(folder), folder / "postgres", claims.port(), password, ("fsync=off",)
        )
        return _running(server)

    return new


@pytest.fixture(scope="session")
def postgres(new_postgres):
    """A bare PostgreSQL server. `postgres.url(name)` leads to one of its databases."""
    with new_postgres() as server:
        yield server


@pytest.fixture(scope="session")
def new_database(postgres):
    """`with new_database() as url:` gives a migrated database, for fixtures of any scope."""
    import psycopg

    from opentwine.store.db import migrate

    def execute(statement):
        with psycopg.connect(postgres.url(), autocommit=True) as connection:
            connection.execute(statement)

    postgres.ensure_database("migrated")
    migrate.upgrade(postgres.url("migrated"))
    # A database cannot be copied while anyone is connected to it.
    execute("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = 'migrated'")

    @contextlib.contextmanager
    def copy():
        name = f"test_{next(_database_numbers)}"
        execute(f"CREATE DATABASE {name} TEMPLATE migrated")
        try:
            yield postgres.url(name)
        finally:
            execute(f"DROP DATABASE {name} WITH (FORCE)")

    return copy


@pytest.fixture
def database_url(new_database):
    with new_database() as url:
        yield url


@pytest.fixture
def database(database_url):
    """A `Database` of this test's own, freshly migrated."""
    from opentwine.store.db import Database

    with contextlib.closing(Database(database_url)) as opened:
        yield opened


@pytest.fixture(scope="session")
def temporal(tmp_path_factory, claims):
    """A bare Temporal server at `temporal.address`, with the namespace `default`."""
    from opentwine.workers.dev.processes import Processes
    from opentwine.workers.dev.temporal import Temporal

    folder = tmp_path_factory.mktemp("temporal")
    with _running(Temporal(Processes(folder), folder / "temporal", claims.port())) as server:
        yield server


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    """A `tw dev` with six hosts that a module's tests share: use names of your own."""
    # Kept for the whole session, its heartbeats would cost more than starting it again does.
    with _stack_factory(tmp_path_factory, []) as make:
        yield make()


@pytest.fixture
def new_stack(request, tmp_path_factory):
    """Makes stacks that the test may break: `new_stack(hosts=3, env={"TW_LOST_AFTER": "4s"})`.

    `namespaces=True` puts each host in a network namespace; see `stack.network`.
    `wait=False` returns before the stack is ready.
    """
    with _stack_factory(tmp_path_factory, request.config.stash[_STACKS]) as make:
        yield make


@pytest.fixture(scope="module")
def new_module_stack(request, tmp_path_factory):
    """`new_stack` for a module's own fixture, so that its tests pay for one start."""
    with _stack_factory(tmp_path_factory, request.config.stash[_STACKS]) as make:
        yield make


def _remove_stores(folder):
    for bulky in (*folder.glob("postgres*"), *folder.glob("temporal*")):
        shutil.rmtree(bulky, ignore_errors=True)


@contextlib.contextmanager
def _stack_factory(tmp_path_factory, shown_on_failure):
    from support.network import HostNetwork, why_no_namespaces
    from support.stack import Stack

    def make(*, namespaces=False, wait=True, folder=None, **options):
        network = None
        if namespaces:
            if reason := why_no_namespaces():
                pytest.skip(reason)
            network = HostNetwork(f"host-{n + 1}" for n in range(options.get("hosts", 6)))
            cleanup.callback(network.close)
        made = Stack(folder or tmp_path_factory.mktemp("stack"), network=network, **options)
        shown_on_failure.append(made)
        cleanup.callback(shown_on_failure.remove, made)
        # pytest keeps the folders of its last runs. The logs are worth that, the data is not.
        cleanup.callback(_remove_stores, made.folder)
        cleanup.callback(made.down)
        return made.up() if wait else made.launch()

    with contextlib.ExitStack() as cleanup:
        yield make
