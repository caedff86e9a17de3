"""`tw install server`: the steps that make this machine a region's control plane."""

import asyncio
import pwd
import shlex
import socket
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from ...activities import temporals
from ...host.facts import own_address
from ...host.files import write_atomically
from ...schemas.errors import BadInput, Conflict, Unavailable
from ...schemas.settings import Settings
from ...store.broker import first_tokens
from ...store.db import Database, migrate
from ...store.directory import tokens
from .. import health
from ..dev import tools
from ..http import check_tls, listen
from . import backups, certificates, env_files, postgres, server_settings, temporal, units
from .layout import EMBEDDED_TEMPORAL, USER, Layout
from .steps import Plan, new_plan, program_folder, read, run

_CONTROL_PLANE = (units.SERVER, units.BROKER, units.SCHEDULER)
_LOOPBACK = ("localhost", "127.0.0.1")


@dataclass(frozen=True)
class Request:
    # To the settings in control.env. An empty value removes one.
    changes: Mapping[str, str] = field(default_factory=dict)
    # How hosts and users reach this machine. The first is the one that they are told.
    addresses: Sequence[str] = ()
    # None keeps things as they are, and is True at the first installation.
    backups: bool | None = None
    restore: Path | None = None
    timeout: float = 300


def plan_removal(layout: Layout) -> Plan:
    plan = new_plan()
    units.remove(plan, layout, units.OF_SERVER)
    return plan


class Installation:
    def __init__(self, layout: Layout, request: Request) -> None:
        self.layout, self.request = layout, request
        self.first = not (layout.units / units.SERVER).exists()
        self.values = server_settings.wanted(layout, request.changes, first=self.first)
        self.settings = server_settings.parse(self.values)
        self.embeds_postgres = self.settings.database_url == layout.database_url()
        self.embeds_temporal = self.settings.temporal_server == EMBEDDED_TEMPORAL
        self.makes_certificate = self.settings.tls_cert == layout.tls / "server.crt"
        declined = layout.no_backups.exists()
        self.backs_up = not declined if request.backups is None else request.backups
        self.services = units.enabled(layout, *_CONTROL_PLANE) or [
            units.SERVER,
            units.scheduler_of(self.values.get("TW_SHARD", "shard-1")),
        ]
        self.names = self._names()
        self.plan = new_plan()

    def make_plan(self) -> Plan:
        self._check_input()
        self._plan_checks()
        self._plan_user_and_programs()
        self._plan_certificates()
        self._plan_settings_and_units()
        self._plan_stores()
        self.plan.add("bring the databases to this release's schema", self._migrate)
        self.plan.add(f"start {', '.join(self.services)}", self._start)
        if self.backs_up:
            self.plan.add(f"back up every night into {self.layout.backups}", self._start_backups)
        elif self.request.backups is False:
            self.plan.file(self.layout.no_backups, "`tw install server --backups` undoes this.\n")
            stop = partial(units.systemctl, "disable", "--now", units.BACKUP_TIMER)
            self.plan.add("turn the nightly backups off", stop)
        self.plan.add(
            "make an admin token if there is none, and print the `tw install agent` line for hosts",
            self._make_tokens,
        )
        return self.plan

    def _names(self) -> list[str]:
        """This machine's names. Earlier ones stay in the certificate, since hosts may use them."""
        asked = [certificates.checked_name(each) for each in self.request.addresses]
        file = self.settings.tls_cert
        before = certificates.names_in(certificates.load(file)) if file and file.exists() else []
        if not self.makes_certificate:
            before = [name for name in before if "*" not in name and name not in _LOOPBACK]
        return list(dict.fromkeys([*((asked + before) or [own_address()]), *_LOOPBACK]))

    def _check_input(self) -> None:
        layout, settings, dump = self.layout, self.settings, self.request.restore
        if not self.makes_certificate:
            check_tls(settings, settings.listen, settings.gateway_listen)
        for name, path in server_settings.files_named(settings).items():
            if not path.is_absolute() or (
                units.is_hidden(path) and layout.config not in path.parents
            ):
                raise BadInput(
                    f"{name}: the services cannot read {path}: put it in {layout.config}"
                )
        if dump and not self.embeds_postgres:
            raise BadInput(
                "--restore is for the embedded PostgreSQL: restore yours with pg_restore"
            )
        if dump and not dump.is_file():
            raise BadInput(f"--restore: {dump} is not a file")
        if self.embeds_postgres and (postgres.exists(layout) or dump):
            self._require_the_regions_key()

    def _require_the_regions_key(self) -> None:
        known = env_files.values_in(self.layout.control_env) | dict(self.request.changes)
        if self.first and not known.get("TW_SECRET_KEY"):
            raise Conflict(
                "the database belongs to a region whose TW_SECRET_KEY is not here, and a new key "
                f"could not read its secrets: copy that region's {self.layout.config} to this "
                "machine, or add --set TW_SECRET_KEY=..."
            )

    def _plan_checks(self) -> None:
        """These come before any change, so that a mistake leaves a working region as it is."""
        units.check_program(self.plan, sandboxed=True)
        if self.first:
            self.plan.add("check that the ports are free", self._check_ports)
        if not self.embeds_postgres:
            self.plan.add("check your PostgreSQL", self._check_database)
        if not self.embeds_temporal:
            namespace, address = self.settings.temporal_namespace, self.settings.temporal_server
            self.plan.add(
                f"check Temporal at {address}, and create the namespace {namespace} if needed",
                lambda: asyncio.run(_ensure_namespace(self.settings)),
            )

    def _check_ports(self) -> None:
        own = [EMBEDDED_TEMPORAL] * self.embeds_temporal
        for address in (self.settings.listen, self.settings.gateway_listen, *own):
            listen(address, "TW_LISTEN").close()

    def _check_database(self) -> None:
        with closing(Database(self.settings.database_url, 1)) as database:
            if migrate.schema_of(database) != "empty":
                self._require_the_regions_key()

    def _plan_user_and_programs(self) -> None:
        layout, plan = self.layout, self.plan
        if USER not in [user.pw_name for user in pwd.getpwall()]:
            account = [
                "--system",
                "--user-group",
                f"--home-dir={layout.data}",
                "--shell=/bin/false",
            ]
            plan.add(f"create the user {USER}", partial(run, "useradd", *account, USER))
        plan.add(f"check that {USER} can run {program_folder() / 'tw'}", self._check_access)
        plan.folder(layout.config, 0o755)
        plan.folder(layout.data, 0o755)
        plan.folder(layout.backups, 0o700, USER)
        needs_pg_dump = self.backs_up and not backups.system_pg_dump()
        fetched = [tools.POSTGRES] * (self.embeds_postgres or needs_pg_dump)
        for tool in fetched + [tools.TEMPORAL] * self.embeds_temporal:
            if not (layout.tools / f"{tool.package}-{tool.version}/.complete").exists():
                plan.add(
                    f"fetch {tool.package} {tool.version} from conda-forge into {layout.tools}",
                    partial(_fetch, tool, layout.tools),
                )

    def _check_access(self) -> None:
        as_user = partial(run, user=USER, group=USER, extra_groups=[])
        try:
            as_user(program_folder() / "tw", "--version")
        except Unavailable as error:
            raise Conflict(f"{error}\nWith the umask 022, {units.REINSTALL}") from None
        for name, path in server_settings.files_named(self.settings).items():
            if path.parent not in (self.layout.tls, self.layout.temporal_tls):
                try:
                    run("runuser", "--user", USER, "--", "test", "-r", path)
                except Unavailable:
                    raise BadInput(
                        f"{name}: the user {USER} cannot read {path}: "
                        f"run `chgrp {USER} {path}` and `chmod g+r {path}`"
                    ) from None

    def _plan_certificates(self) -> None:
        layout, plan = self.layout, self.plan
        if self.embeds_temporal and not (layout.temporal_tls / "ca.crt").exists():
            plan.folder(layout.temporal_tls, 0o755)
            plan.add(
                f"make the certificates that guard Temporal's port, in {layout.temporal_tls}",
                partial(temporal.make_certificates, layout.temporal_tls, USER),
            )
        if self.makes_certificate:
            plan.folder(layout.tls, 0o755)
            if new_authority := not (layout.tls / "ca.crt").exists():
                plan.add(
                    f"make a certificate authority in {layout.tls}",
                    lambda: certificates.new_authority().save(layout.tls / "ca"),
                )
            if new_authority or self._certificate_is_due():
                plan.add(f"make a certificate for {', '.join(self.names)}", self._make_certificate)
        # After a copy from another machine, the keys may belong to another group.
        keys = [layout.tls / "server.key", *layout.temporal_tls.glob("*.key")]
        if keys := [key for key in keys if key.exists() and not _is_shared(key)]:
            plan.add(f"let {USER} read its keys", partial(_share, keys))

    def _certificate_is_due(self) -> bool:
        if not (file := self.layout.tls / "server.crt").exists():
            return True
        current = certificates.load(file)
        expires = certificates.time_left(current) < certificates.RENEW_WITHIN
        return expires or certificates.names_in(current) != self.names

    def _make_certificate(self) -> None:
        stem = self.layout.tls / "server"
        # With the same key, a server never reads a certificate and a key that do not match.
        key = certificates.Pair.load(stem).key if stem.with_suffix(".crt").exists() else None
        authority = certificates.Pair.load(self.layout.tls / "ca")
        certificates.issue(authority, self.names, key=key).save(stem, USER)

    def _plan_settings_and_units(self) -> None:
        layout, plan, file = self.layout, self.plan, self.layout.control_env
        text = env_files.rewritten(file, self.values)
        if (before := read(file)) and before != text:
            plan.file(file.with_suffix(".env.previous"), before, 0o600)
        plan.file(file, text, 0o600, env_files.changed_names(file, self.values))
        unwanted = [units.POSTGRES] * (not self.embeds_postgres)
        unwanted += [units.TEMPORAL_SOCKET, units.TEMPORAL] * (not self.embeds_temporal)
        units.remove(plan, layout, unwanted)
        units.write(plan, layout, [unit for unit in units.OF_SERVER if unit not in unwanted])

    def _plan_stores(self) -> None:
        layout, plan = self.layout, self.plan
        if self.embeds_temporal:
            plan.folder(layout.temporal, 0o700, USER)
            plan.add("start the embedded Temporal", self._start_temporal)
        if self.embeds_postgres:
            plan.folder(layout.postgres, 0o700, USER)
            if not postgres.exists(layout):
                initialize = partial(postgres.initialize, layout)
                plan.add(f"create the embedded PostgreSQL in {layout.postgres}", initialize)
            plan.add("start the embedded PostgreSQL", self._start_postgres)
        if dump := self.request.restore:
            load = partial(postgres.load_backup, layout, dump.absolute())
            plan.add(f"load {dump} into a new database", load)
            plan.add("stop the control plane, and switch to that database", self._switch_database)

    def _start_temporal(self) -> str:
        """Temporal exits if its start takes a minute, so nothing else is started beside it."""

        async def check() -> None:
            await temporals.check_namespace(await temporals.connect(self.settings))

        said = units.start(self.layout, [units.TEMPORAL_SOCKET, units.TEMPORAL])
        units.wait_until(lambda: asyncio.run(check()), [units.TEMPORAL], self.request.timeout)
        return said

    def _start_postgres(self) -> str:
        said = units.start(self.layout, [units.POSTGRES])
        create = partial(postgres.create_database, self.layout)
        units.wait_until(create, [units.POSTGRES], self.request.timeout)
        return said

    def _switch_database(self) -> str:
        with closing(Database(self.layout.database_url("restored"), 1)) as database:
            if migrate.schema_of(database) == "empty":
                raise BadInput(f"{self.request.restore} is not a backup of OpenTwine's database")
        self._stop_control_plane()
        try:
            return postgres.switch_to_backup(self.layout)
        except Unavailable:
            units.systemctl("start", *self.services)
            raise

    def _stop_control_plane(self) -> None:
        units.systemctl("daemon-reload")
        units.systemctl("stop", "opentwine-scheduler@*", units.SERVER, units.BROKER, units.BACKUP)

    def _migrate(self) -> str:
        settings = self.settings
        with closing(Database(settings.database_url, 1, settings.shard_databases)) as database:
            schemas = {name: migrate.schema_of(store) for name, store in database.stores.items()}
        if set(schemas.values()) == {"current"}:
            return "they have it already"
        backs_up = self.backs_up and "old" in schemas.values()
        if backs_up:
            self._back_up()
        self._stop_control_plane()
        for name in schemas:
            migrate.upgrade(settings.shard_databases.get(name, settings.database_url), name)
        return f"a backup of the old schema is in {self.layout.backups}" if backs_up else ""

    def _back_up(self) -> None:
        units.systemctl("daemon-reload")
        try:
            units.systemctl("start", units.BACKUP)
        except Unavailable:
            raise Unavailable(
                "the backup failed: mend it, or back up yourself and add --no-backups. "
                f"Its log ends with:\n{units.last_lines(units.BACKUP)}"
            ) from None

    def _start(self) -> str:
        said = units.start(self.layout, self.services)
        watched = self.services + [units.TEMPORAL] * self.embeds_temporal
        units.wait_until(self._check_health, watched, self.request.timeout)
        return said

    def _check_health(self) -> None:
        for unit in self.services:
            check_service(unit)
        health.check_stores()

    def _start_backups(self) -> None:
        self.layout.no_backups.unlink(missing_ok=True)
        units.start(self.layout, [units.BACKUP_TIMER])
        # The first one shows now, and not tomorrow, whether backups work.
        if not backups.dumps_in(self.layout.backups / "region"):
            self._back_up()

    def _make_tokens(self) -> None:
        layout, settings, name = self.layout, self.settings, self.names[0]
        scheme, port = "https" if settings.tls_cert else "http", settings.listen.rpartition(":")[2]
        url = f"{scheme}://{f'[{name}]' if ':' in name else name}:{port}"
        authority = layout.tls / "ca.crt" if self.makes_certificate else None
        saved = env_files.values_in(layout.admin_env)
        author = f"tw install on {socket.gethostname()}"
        with closing(Database(settings.database_url, 1)) as database:
            join = database.run(tokens.create_token, role="join", author=author)
            admin = saved.get("TW_TOKEN")
            if not database.run(first_tokens.an_admin):
                admin = database.run(first_tokens.bootstrap, "admin", author, again=False)
        if admin:
            trusted = authority or saved.get("TW_CA_FILE")
            values = {"TW_URL": url, "TW_TOKEN": admin, "TW_CA_FILE": trusted}
            lines = [f"export {k}={shlex.quote(str(v))}\n" for k, v in values.items() if v]
            write_atomically(layout.admin_env, "".join(lines).encode())
            self.plan.results["admin_env"] = str(layout.admin_env)
        command = ["tw", "install", "agent", "--url", url, "--join-token", join]
        if authority:
            command += ["--ca", certificates.as_word(certificates.load(authority))]
        self.plan.results |= {"url": url, "join_command": shlex.join(command)}


def check_service(unit: str) -> None:
    """Raises `Unavailable` unless it is healthy. The environment must have its settings."""
    if shard := units.shard_of(unit):
        health.check_scheduler(shard)
    else:
        health.check_listener(of_broker=unit == units.BROKER)


async def _ensure_namespace(settings: Settings) -> None:
    await temporals.ensure_namespace(await temporals.connect(settings))


def _fetch(tool: tools.Tool, folder: Path) -> None:
    tools.fetch_once(tool, folder)


def _is_shared(key: Path) -> bool:
    groups = [user.pw_gid for user in pwd.getpwall() if user.pw_name == USER]
    return key.stat().st_gid in groups and key.stat().st_mode & 0o777 == 0o640


def _share(keys: Sequence[Path]) -> None:
    run("chgrp", USER, *keys)
    run("chmod", "640", *keys)
