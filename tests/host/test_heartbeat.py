"""When an agent gives up on its broker. The test plays the broker's part, message by message."""

import asyncio
from unittest import mock

import pytest

from opentwine.host.broker_link import BrokerLink
from opentwine.host.heartbeat import Session
from opentwine.schemas.inventory import HostFacts
from opentwine.schemas.messages.agent_api import PROTOCOL, Enrolment, HeartbeatReply
from opentwine.schemas.messages.agent_socket import FromBroker


@pytest.fixture
async def checking_in():
    """A session whose check-in has been sent, and whose timeout is less than one interval."""
    facts = HostFacts(name="host-1")
    enrolment = Enrolment(protocol=PROTOCOL, version="", agent_id="a", facts=facts, drivers=[])
    session = Session(None, enrolment, "boot")
    link = session.broker = BrokerLink("http://broker", session._on_message, session._on_close)
    link.transport = mock.Mock()
    tasks = mock.Mock(reports=list, newest_command=lambda: None, discard=mock.AsyncMock())
    report = asyncio.create_task(session._report(link, tasks, full=True))
    await asyncio.sleep(0)
    yield session, link, report
    await asyncio.gather(report, return_exceptions=True)


async def test_it_leaves_a_broker_that_does_not_answer_its_report(checking_in):
    session, link, _ = checking_in
    session.beat(None, b"")
    assert not link.failure
    session.beat(None, b"")
    assert "does not answer" in str(link.failure)


async def test_a_heartbeat_that_it_holds_back_needs_no_answer(checking_in):
    session, link, report = checking_in
    link.on_text(FromBroker(call=0, reply=HeartbeatReply(interval=15)).encode())
    session.beat(None, b"")
    await report
    session.beat(None, b"")
    assert not link.failure
    session.beat(None, b"")
    assert "does not answer" in str(link.failure)
