"""What `tw doctor` checks on a machine of the control plane."""

import asyncio
import time
from collections.abc import Iterator, Mapping
from contextlib import closing

from ...activities import temporals
from ...schemas.access import SYSTEM
from ...schemas.errors import Refusal, Unavailable
from ...schemas.settings import Settings
from ...store.db import Database, migrate
from ...store.db.database import title_of
from ...store.shard import restore
from ..http import check_tls
from . import backups, certificates, server_settings, units
from .findings import Finding, ok, problem, warning
from .layout import EMBEDDED_TEMPORAL, Layout
from .machine_checks import check_disk, check_unit
from .server import check_service

_AGAIN = "Run `tw install server`."
# A nightly backup may be an hour late, and take a while.
_OLDEST_BACKUP_HOURS = 36


def check_server(layout: Layout, values: Mapping[str, str]) -> Iterator[Finding]:
    settings, installed = server_settings.parse(values), layout.control_env.exists()
    for message in server_settings.misspelled(values) if installed else ():
        yield warning("settings", message, f"Correct or delete it in {layout.control_env}.")
    if not settings.secret_key:
        remedy = "Set it to the output of `openssl rand -hex 32`, the same on every server."
        yield warning("settings", "without TW_SECRET_KEY, no secret can be stored", remedy)
    yield from _check_certificate(layout, settings)
    services = units.enabled(layout, units.SERVER, units.BROKER, units.SCHEDULER) or [units.SERVER]
    if installed:
        stores = [units.POSTGRES] * (settings.database_url == layout.database_url())
        stores += [units.TEMPORAL] * (settings.temporal_server == EMBEDDED_TEMPORAL)
        for unit in stores + services:
            yield from check_unit(layout, unit, "server")
    yield from _check_databases(settings)
    for name in settings.temporals:
        yield asyncio.run(_check_temporal(settings.for_shard(name)))
    for unit in services:
        part = unit.removeprefix("opentwine-").removesuffix(".service")
        try:
            check_service(unit)
            yield ok(part, "it is healthy")
        except Unavailable as error:
            remedy = f"Read `journalctl -u {unit}`." if installed else "Start it, or read its log."
            yield problem(part, str(error), remedy)
    if installed:
        yield from _check_backups(layout, settings)
        yield check_disk(layout.data, "Free some space: the databases and backups are kept there.")


def _check_certificate(layout: Layout, settings: Settings) -> Iterator[Finding]:
    file = settings.tls_cert
    renew = _AGAIN if file == layout.tls / "server.crt" else f"Replace {file} with a new one."
    try:
        check_tls(settings, settings.listen, settings.gateway_listen)
        left = certificates.time_left(certificates.load(file)) if file else None
    except Refusal as refusal:
        yield problem("certificate", str(refusal), "Correct TW_TLS_CERT and TW_TLS_KEY.")
        return
    if left is None:
        return
    if left.days < 0:
        yield problem("certificate", f"{file} has expired", renew)
    elif left < certificates.RENEW_WITHIN / 4:
        yield warning("certificate", f"{file} expires in {left.days} days", renew)
    else:
        yield ok("certificate", f"{file} is good for {left.days} more days")
    if (key := settings.tls_key) and key.stat().st_mode & key.parent.stat().st_mode << 2 & 0o004:
        remedy = f"Run `chgrp opentwine {key}` and `chmod 640 {key}`."
        yield problem("certificate", f"every user can read {key}", remedy)


def _check_databases(settings: Settings) -> Iterator[Finding]:
    with closing(Database(settings.database_url, 1, settings.shard_databases)) as database:
        findings = [_check_database(store) for store in database.stores.values()]
        yield from findings
        usable = all(each.level == "ok" for each in findings)
        if usable and database.run(restore.status, SYSTEM).paused:
            remedy = "Run `tw recovery status`, and follow what it says."
            yield warning("region", "it is paused after a restore", remedy)


def _check_database(store: Database) -> Finding:
    title = title_of(store.store)
    try:
        if migrate.schema_of(store) == "current":
            return ok("database", f"{title} answers, and has this release's schema")
    except Unavailable as error:
        return problem("database", str(error), "Start PostgreSQL, or correct the database's URL.")
    except Refusal as error:
        return problem("database", str(error), "Install that release, or restore a backup.")
    remedy = "Run `tw install server`, or `tw migrate`."
    return problem("database", f"{title} does not have this release's schema", remedy)


async def _check_temporal(settings: Settings) -> Finding:
    try:
        await temporals.check_namespace(await temporals.connect(settings))
    except Refusal as error:
        return problem(
            "temporal", str(error), "Start Temporal, or correct the TW_TEMPORAL_ settings."
        )
    return ok("temporal", f"{settings.temporal_server} has {settings.temporal_namespace}")


def _check_backups(layout: Layout, settings: Settings) -> Iterator[Finding]:
    if not units.enabled(layout, units.BACKUP_TIMER):
        if settings.database_url == layout.database_url() or not layout.no_backups.exists():
            yield warning("backups", "they are off", "Run `tw install server --backups`.")
        return
    remedy = f"Run `systemctl start {units.BACKUP}`, and read `journalctl -u {units.BACKUP}`."
    for name in backups.urls_of(settings):
        dumps = backups.dumps_in(layout.backups / name)
        hours = (time.time() - dumps[-1].stat().st_mtime) / 3600 if dumps else None
        if hours is None:
            yield problem("backups", f"there is none in {layout.backups / name}", remedy)
        elif hours > _OLDEST_BACKUP_HOURS:
            yield problem("backups", f"the newest, {dumps[-1]}, is {hours:.0f} hours old", remedy)
        else:
            yield ok("backups", f"the newest is {dumps[-1]}")
