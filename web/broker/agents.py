"""A broker's connected agents, and what the rest of the control plane has for them.

Other processes reach a broker through PostgreSQL's notifications, so they need no address.
"""

import asyncio
import resource
import time
from http import HTTPStatus

from picows import WSUpgradeRequest, WSUpgradeResponse, WSUpgradeResponseWithListener

from ...schemas.errors import Unavailable
from ...schemas.messages.agent_socket import SOCKET_PATH, FromBroker, WakeUp
from ...schemas.messages.live import JobUsage, LiveData, LiveQuery, ReadHosts
from ...schemas.messages.relay import Question
from ...schemas.names import ENDPOINTS_CHANNEL
from ...store.broker import brokers, relay
from ...store.directory import recovery, tokens
from .broker import Broker
from .connection import AgentConnection
from .endpoints import EndpointFeed
from .names import NameReader

CHANNELS = (
    ENDPOINTS_CHANNEL,
    brokers.WAKE_CHANNEL,
    recovery.CHECK_IN_CHANNEL,
    relay.QUESTION_CHANNEL,
    tokens.REVOKED_CHANNEL,
)
# The share of the process's open files that agents may take. The rest is for the database and API.
_SHARE_OF_FILES = 0.9
# A wake-up is kept for a host that is just connecting, for about as long as its activity waits.
_WAKE_UP_LIFE = 5.0
# Heartbeats are served between two slices of a query's hosts.
_HOSTS_PER_SLICE = 500


class Agents:
    def __init__(self, broker: Broker) -> None:
        self.broker = broker
        self.endpoints = EndpointFeed(broker)
        self.names = NameReader(broker)
        self.connections: set[AgentConnection] = set()
        self.capacity = int(resource.getrlimit(resource.RLIMIT_NOFILE)[0] * _SHARE_OF_FILES)
        self._by_host: dict[str, AgentConnection] = {}
        # Recent wake-ups: when each came, for which hosts, and the message.
        self._wake_ups: list[tuple[float, set[str], bytes]] = []
        # The hosts that may have questions waiting.
        self._asked: set[str] = set()
        self._has_questions, self._has_queries = asyncio.Event(), asyncio.Event()
        notifications = broker.notifications
        notifications.on(brokers.WAKE_CHANNEL, self._wake)
        notifications.on(relay.QUESTION_CHANNEL, self._note_question)
        notifications.on(tokens.REVOKED_CHANNEL, self._revoke)

    def accept(
        self, request: WSUpgradeRequest
    ) -> AgentConnection | WSUpgradeResponseWithListener | None:
        if request.path != SOCKET_PATH.encode():
            return None
        try:
            self.broker.require_database()
            if len(self.connections) >= self.capacity:
                self.broker.note_refusal()
                raise Unavailable("this broker has no room for another agent")
        except Unavailable as error:
            status, text = HTTPStatus.SERVICE_UNAVAILABLE, str(error).encode()
            refusal = WSUpgradeResponse.create_error_response(status, text)
            return WSUpgradeResponseWithListener(refusal, None)
        return AgentConnection(self, request.headers.get("Authorization", "").partition(" ")[2])

    def add(self, connection: AgentConnection) -> None:
        """Call it after each check-in."""
        if connection not in self.connections:
            return
        earlier, self._by_host[connection.host] = self._by_host.get(connection.host), connection
        if earlier and earlier is not connection:
            earlier.close()
        for _, hosts, message in self._recent_wake_ups():
            if connection.host in hosts:
                connection.send_text(message)
        self._note_question(connection.host)

    def remove(self, connection: AgentConnection) -> None:
        self.connections.discard(connection)
        if self._by_host.get(connection.host) is connection:
            del self._by_host[connection.host]

    def _revoke(self, token_id: str) -> None:
        for connection in [each for each in self.connections if each.token_id == token_id]:
            connection.close()

    async def leave_if_cut_off(self) -> None:
        """Other brokers would take this one's hosts for silent, so its agents must go to them."""
        for connection in list(self.connections) if self.broker.is_cut_off else ():
            connection.close()

    def _recent_wake_ups(self) -> list[tuple[float, set[str], bytes]]:
        while self._wake_ups and self._wake_ups[0][0] < time.monotonic() - _WAKE_UP_LIFE:
            del self._wake_ups[0]
        return self._wake_ups

    def _wake(self, payload: str) -> None:
        route, *hosts = payload.split(" ")
        wake_up = WakeUp(route=route, idle_timeout=self.broker.settings.worker_idle_timeout)
        message = FromBroker(wake_up=wake_up).encode()
        self._recent_wake_ups().append((time.monotonic(), set(hosts), message))
        for connection in filter(None, map(self._by_host.get, hosts)):
            connection.send_text(message)

    def _note_question(self, addressee: str) -> None:
        if addressee in self._by_host:
            self._asked.add(addressee)
            self._has_questions.set()
        elif addressee == relay.broker_address(self.broker.address.id):
            self._has_queries.set()

    async def pass_questions_on(self) -> None:
        """Waits until there are questions for agents, and sends them."""
        await self._has_questions.wait()
        self._has_questions.clear()
        hosts, self._asked = self._asked, set()
        for host, body in await self.broker.run(relay.collect, hosts, self.broker.address.id):
            if connection := self._by_host.get(host):
                question = Question.model_validate_json(body)
                connection.send_text(FromBroker(question=question).encode())

    async def answer_queries(self) -> None:
        """Waits until there are queries for live data, and answers them."""
        await self._has_queries.wait()
        self._has_queries.clear()
        for question in await self.broker.run(relay.collect_queries, self.broker.address.id):
            answer = await self._answer(question.query)
            await self.broker.run(relay.answer_query, question.id, answer)

    async def _answer(self, query: LiveQuery) -> LiveData:
        named = query.hosts if isinstance(query, ReadHosts) else query.tasks
        hosts = self.broker.leases.hosts() if named is None else list(named)
        whole = LiveData()
        for start in range(0, len(hosts), _HOSTS_PER_SLICE):
            part = self.broker.leases.answer(query, hosts[start : start + _HOSTS_PER_SLICE])
            whole.hosts |= part.hosts
            for job, sums in part.jobs.items():
                whole.jobs.setdefault(job, JobUsage()).add(sums.tasks, sums.cpu_milli, sums.memory)
            await asyncio.sleep(0)
        return whole
