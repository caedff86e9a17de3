"""Destinations for notifications, and the subscriptions that send events to them."""

from pydantic import SecretStr

from ...planning.diff import changed_fields
from ...schemas.access import Caller
from ...schemas.errors import BadInput, Conflict, Forbidden, NotFound, Unavailable
from ...schemas.notification import DestinationView, NotificationSpec, NotificationView
from ...schemas.plan import Plan
from ...schemas.tables.fleet import Entitlement
from ...schemas.tables.notifications import Destination, Subscription
from ..db import Transaction, encryption

_VIEW = 'SELECT name, entitlement, events, destination AS "to", author FROM subscriptions'


def label(name: str) -> bytes:
    return f"destination {name}".encode()


def set_destination(
    tx: Transaction, caller: Caller, key: SecretStr | None, name: str, url: str, service: str
) -> DestinationView:
    caller.require_admin("define a destination")
    sealed = encryption.seal(tx, key, label(name), url)
    row = {"name": name, "sealed_url": sealed, "service": service}
    tx.upsert(Destination, [row | {"author": caller.name, "updated_at": tx.now, "error": ""}])
    # The new URL may be the cure for messages that wait.
    query = "UPDATE deliveries SET due = %(now)s WHERE destination = %(name)s AND due > %(now)s"
    tx.execute(query, name=name, now=tx.now)
    tx.record("destination.set", f"set the destination {name}", author=caller.name)
    return next(each for each in list_destinations(tx, caller) if each.name == name)


def url_of(tx: Transaction, key: SecretStr | None, name: str) -> str:
    destination = tx.get(Destination, name)
    if destination is None:
        raise NotFound(f"there is no destination {name}")
    url = encryption.unseal(key, label(name), destination.sealed_url) if key else None
    if url is None:
        raise Unavailable(f"TW_SECRET_KEY is not the key that the destination {name} was set with")
    return url


def list_destinations(tx: Transaction, caller: Caller) -> list[DestinationView]:
    caller.require_reader()
    return tx.select(
        DestinationView,
        """SELECT name, service, author, updated_at, error, (SELECT count(*) FROM deliveries
            WHERE destination = name AND due IS NOT NULL) AS waiting
        FROM destinations ORDER BY name""",
    )


def delete_destination(tx: Transaction, caller: Caller, name: str) -> None:
    caller.require_admin("delete a destination")
    if not tx.execute("DELETE FROM destinations WHERE name = %(name)s", name=name):
        raise NotFound(f"there is no destination {name}")
    if user := tx.value("SELECT name FROM subscriptions WHERE destination = %(name)s", name=name):
        raise Conflict(f"notification {user} still uses the destination {name}")
    tx.execute("DELETE FROM deliveries WHERE destination = %(name)s", name=name)
    tx.record("destination.deleted", f"deleted the destination {name}", author=caller.name)


def _require_owner(caller: Caller, entitlement: str | None) -> None:
    if entitlement:
        caller.require_manager(entitlement)
    else:
        caller.require_fleet_operator("manage a notification that has no `entitlement`")


def _locked(tx: Transaction, name: str) -> NotificationView | None:
    tx.lock(f"notification {name}")
    return next(iter(tx.select(NotificationView, f"{_VIEW} WHERE name = %(n)s", n=name)), None)


def apply(tx: Transaction, caller: Caller, spec: NotificationSpec) -> Plan:
    """A new or changed one is sent only the events that follow."""
    _require_owner(caller, spec.entitlement)
    present = _locked(tx, spec.name)
    if present and caller.entitlement not in (None, present.entitlement):
        raise Forbidden(f"the name {spec.name} is taken by a notification of another entitlement")
    if spec.entitlement and tx.get(Entitlement, spec.entitlement) is None:
        raise BadInput(f"notification {spec.name}: there is no entitlement {spec.entitlement}")
    if tx.get(Destination, spec.to, lock=True) is None:
        raise BadInput(
            f"notification {spec.name}: there is no destination {spec.to}. "
            f"An admin defines it with `tw notification destination {spec.to} URL`"
        )
    before = present.model_dump(exclude={"author"}, exclude_none=True) if present else {}
    changes = changed_fields(before, spec.model_dump(exclude={"kind"}, exclude_none=True))
    plan = Plan(kind=spec.kind, name=spec.name, action="none", changes=changes)
    if changes:
        plan.action = "update" if present else "create"
        newest = tx.value("SELECT coalesce(max(id), 0) FROM events")
        row = spec.model_dump(exclude={"kind", "to"}) | {"destination": spec.to}
        marks = {"read_up_to": newest, "newest": newest, "marked_at": tx.now}
        tx.upsert(Subscription, [row | marks | {"author": caller.name}])
        _record(tx, caller, "applied", spec.name, spec.entitlement)
    return plan


def list_notifications(tx: Transaction, caller: Caller) -> list[NotificationView]:
    caller.require_reader()
    query = f"{_VIEW} WHERE %(team)s::text IS NULL OR entitlement = %(team)s ORDER BY name"
    return tx.select(NotificationView, query, team=caller.entitlement)


def delete(tx: Transaction, caller: Caller, name: str) -> None:
    caller.require_reader()
    present = _locked(tx, name)
    if present is None:
        raise NotFound(f"there is no notification {name}")
    _require_owner(caller, present.entitlement)
    tx.execute("DELETE FROM subscriptions WHERE name = %(name)s", name=name)
    _record(tx, caller, "deleted", name, present.entitlement)


def _record(tx: Transaction, caller: Caller, done: str, name: str, entitlement: str | None) -> None:
    message = f"{done} the notification {name}"
    tx.record(f"notification.{done}", message, author=caller.name, entitlement=entitlement)
