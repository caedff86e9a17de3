"""A broker: takes heartbeats, keeps leases, and tells the database only what has changed.

`store/broker/brokers.py` explains how the database knows that a host is alive.
"""

import logging
import math
import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass

from ...activities import heartbeats
from ...planning import failover
from ...schemas.access import Caller
from ...schemas.errors import Conflict, Forbidden, Refusal, Unavailable
from ...schemas.messages.agent_api import BrokerAddress, Heartbeat, HeartbeatReply
from ...schemas.messages.agent_socket import Directions, FromBroker
from ...schemas.settings import Settings
from ...store.broker import brokers, health
from ...store.db import Database, Transaction
from ...store.db.notifications import Notifications
from ...store.directory import recovery, tokens
from .batching import Batcher
from .leases import Lease, Leases

log = logging.getLogger(__name__)

# Agents come in thousands when a broker dies. These pauses make their batches larger.
_TOKEN_CHECK_PAUSE, _CHECK_IN_PAUSE = 0.1, 0.25


@dataclass(slots=True)
class CheckIn:
    beat: Heartbeat
    # The host's token, unless it has been checked already.
    bearer: str | None = None
    # The rest is set once it has been written.
    caller: Caller | None = None
    token_lasts: float | None = None
    lease: Lease | None = None


class Broker:
    """One in a server has no `url`. Only such a broker makes hosts' silence count.

    Every agent knows the servers, and turns to them last. So while one of them can take an agent,
    a host that stays silent has no excuse.
    """

    def __init__(
        self,
        settings: Settings,
        database: Database,
        notifications: Notifications,
        *,
        url: str = "",
        datacenter: str = "",
    ) -> None:
        self.settings, self.database, self.notifications = settings, database, notifications
        self.run = database.call
        self.address = BrokerAddress(id="", url=url, datacenter=datacenter)
        self.leases = Leases()
        self.directions = Directions()
        self.token_checks = Batcher(self._check_tokens, _TOKEN_CHECK_PAUSE)
        self.directions_message = FromBroker(directions=self.directions).encode()
        self.check_ins = Batcher(self._write_check_ins, _CHECK_IN_PAUSE)
        self.reports = Batcher(self._write_reports)
        self._renewals = 0
        self._renewed_at = self._refused_at = -math.inf
        self._late_after = failover.late_after(settings.heartbeat_interval, settings.suspect_after)
        notifications.on(recovery.CHECK_IN_CHANNEL, self._on_check_in_wanted)
        # Requests to check in, and revocations of tokens, may have been missed.
        notifications.on_reconnect(self.leases.mark_stale)

    def _on_check_in_wanted(self, payload: str) -> None:
        exempt, *hosts = payload.split(" ")
        if exempt != self.address.id:
            self.leases.mark_stale(set(hosts) or None)

    @property
    def is_cut_off(self) -> bool:
        """Whether its lease has run out. It then sends its agents to other brokers."""
        return time.monotonic() - self._renewed_at > self.settings.broker_lease

    def require_database(self) -> None:
        if self.is_cut_off:
            raise Unavailable("this broker cannot write to the database")

    def note_refusal(self) -> None:
        """Call it when an agent is turned away for lack of room."""
        if time.monotonic() - self._refused_at > self.settings.suspect_after:
            log.warning("agents are being refused: raise the limit of open files, or add a broker")
        self._refused_at = time.monotonic()

    async def take(self, beat: Heartbeat) -> HeartbeatReply:
        """A heartbeat whose token has been checked. A change is answered once it is written."""
        self.require_database()
        if beat.full:
            return await self.check_ins.submit(CheckIn(beat))
        reply = HeartbeatReply(interval=self.settings.heartbeat_interval)
        if beat.attempts or beat.descriptions:
            reply = await self.reports.submit(beat)
        lease = self.leases.get(beat.host)
        reply.send_full |= not (lease and lease.renew(beat))
        return reply

    async def _check_tokens(self, bearers: list[str]) -> list[Caller | Refusal]:
        found = await self.run(tokens.authenticate_all, bearers)
        return [
            each if isinstance(each, Refusal) else each[0]
            for each in map(found.__getitem__, bearers)
        ]

    async def _write_reports(self, beats: list[Heartbeat]) -> list[HeartbeatReply | Refusal]:
        replies = await self.run(heartbeats.record_reports, beats)
        return [self._reply_to(beat, replies) for beat in beats]

    def _reply_to(
        self, beat: Heartbeat, replies: Mapping[tuple[str, str], HeartbeatReply]
    ) -> HeartbeatReply | Refusal:
        reply = replies.get((beat.host, beat.agent_id))
        if reply is None:
            return Conflict(f"this agent is not the one enrolled as {beat.host}")
        return reply.model_copy(update={"interval": self.settings.heartbeat_interval})

    async def _write_check_ins(self, batch: list[CheckIn]) -> list[HeartbeatReply | Refusal]:
        with self.leases.checking_in([each.beat for each in batch]) as leases:
            results = await self.run(self._check_in, batch, self.address.id)
        for each, lease, result in zip(batch, leases, results, strict=True):
            if isinstance(result, HeartbeatReply):
                self.leases.grant(lease)
                lease.renew(each.beat)
                each.lease = lease
        return results

    def _check_in(
        self, tx: Transaction, batch: list[CheckIn], broker: str
    ) -> list[HeartbeatReply | Refusal]:
        found = tokens.authenticate_all(tx, [each.bearer for each in batch if each.bearer])
        refusals: dict[int, Refusal] = {}
        for at, each in enumerate(batch):
            if each.bearer is None:
                continue
            token = found[each.bearer]
            if isinstance(token, Refusal):
                refusals[at] = token
                continue
            each.caller, each.token_lasts = token
            try:
                each.caller.require_host(each.beat.host)
            except Forbidden as refusal:
                refusals[at] = refusal
        beats = [each.beat for at, each in enumerate(batch) if at not in refusals]
        replies = heartbeats.record_reports(tx, beats, broker)
        return [refusals.get(at) or self._reply_to(c.beat, replies) for at, c in enumerate(batch)]

    async def renew(self) -> None:
        """Call it often, and once before the first agent connects."""
        began = time.monotonic()
        heard_since = self.leases.end_late(began - self._late_after)
        ended = dict(self.leases.ended)
        others = await self.run(self._renew, heard_since, ended, self._takes_agents())
        if others is None:
            await self._start_over()
            return
        self._renewals, self._renewed_at = self._renewals + 1, began
        for host, seen_at in ended.items():
            if self.leases.ended.get(host) == seen_at:
                del self.leases.ended[host]
        settings = self.settings
        directions = Directions(
            brokers=others,
            timeout=max(Directions().timeout, self._late_after - settings.heartbeat_interval),
            spread=failover.reconnect_spread(len(self.leases.hosts()), settings.suspect_after),
        )
        if directions != self.directions:
            self.directions = directions
            self.directions_message = FromBroker(directions=directions).encode()

    def _takes_agents(self) -> bool:
        refusing = time.monotonic() - self._refused_at < self.settings.suspect_after
        return not refusing and self.check_ins.delay < self.settings.broker_lease

    def _renew(
        self, tx: Transaction, heard_since: float, ended: dict[str, float], takes_agents: bool
    ) -> list[BrokerAddress] | None:
        if not brokers.renew(tx, self.address.id, self._renewals, heard_since):
            return None
        # One of them may have checked in again meanwhile, here or elsewhere.
        recovery.tell_brokers(tx, brokers.detach(tx, self.address.id, ended))
        if takes_agents and not self.address.url:
            health.note_listening(tx, self.settings)
        return brokers.advertised(tx, self.settings)

    async def _start_over(self) -> None:
        """Takes a new id, since it no longer knows which hosts the database has under the old."""
        address = self.address.model_copy(update={"id": uuid.uuid4().hex[:12]})
        await self.run(brokers.register, address)
        self.address, self._renewals = address, 0
        self.leases.mark_stale()
        await self.renew()
