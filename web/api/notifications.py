"""Notifications, and their destinations. A destination's URL can be set but not read."""

from fastapi import APIRouter

from ...activities import notifications
from ...schemas.errors import Conflict
from ...schemas.notification import (
    DestinationView,
    NotificationSpec,
    NotificationView,
    SetDestination,
)
from ...schemas.plan import Plan
from ...schemas.views.common import Deleted
from ...store.directory import subscriptions
from .common import DocumentBody, NamePath, SessionDep, parse_as

router = APIRouter(tags=["notifications"])


@router.get("/notifications")
async def list_notifications(session: SessionDep) -> list[NotificationView]:
    return await session.read(subscriptions.list_notifications)


@router.post("/notifications")
async def apply_notification(session: SessionDep, document: DocumentBody) -> Plan:
    """Creates or updates it, and returns what changed."""
    return await session.change(subscriptions.apply, await parse_as(NotificationSpec, document))


@router.delete("/notifications/{notification}")
async def delete_notification(session: SessionDep, notification: NamePath) -> Deleted:
    await session.change(subscriptions.delete, notification)
    return Deleted(kind="notification", name=notification)


@router.get("/destinations")
async def list_destinations(session: SessionDep) -> list[DestinationView]:
    return await session.read(subscriptions.list_destinations)


@router.put("/destinations/{destination}")
async def set_destination(
    session: SessionDep, destination: NamePath, body: SetDestination
) -> DestinationView:
    """Takes an Apprise URL. Any team's notification may then name the destination."""
    session.caller.require_admin("define a destination")
    url, key = body.url.get_secret_value().strip(), session.services.settings.secret_key
    service = await notifications.service_of(url)
    return await session.change(subscriptions.set_destination, key, destination, url, service)


@router.post("/destinations/{destination}/test")
async def test_destination(session: SessionDep, destination: NamePath) -> DestinationView:
    """Sends a message now. 409 if the destination does not accept it."""
    session.caller.require_admin("test a destination")
    settings = session.services.settings
    url = await session.services.run(subscriptions.url_of, settings.secret_key, destination)
    title, body = f"OpenTwine {settings.region}: test", f"Sent by {session.caller.name}."
    if error := await notifications.send(url, title, body):
        raise Conflict(f"destination {destination}: {error}")
    known = await session.read(subscriptions.list_destinations)
    return next(each for each in known if each.name == destination)


@router.delete("/destinations/{destination}")
async def delete_destination(session: SessionDep, destination: NamePath) -> Deleted:
    await session.change(subscriptions.delete_destination, destination)
    return Deleted(kind="destination", name=destination)
