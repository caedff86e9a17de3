"""Carries questions to agents and brokers, and the answers back to any control-plane process."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator, Collection, Mapping
from contextlib import suppress

import anyio

from ...schemas.errors import Unavailable
from ...schemas.messages.live import LiveData, LiveQuery, LiveQuestion
from ...schemas.messages.relay import Answer, Ask, Question
from ...schemas.tables import control
from ..db import Database, Transaction
from ..db.notifications import Notifications

QUESTION_CHANNEL = "opentwine_question"
ANSWER_CHANNEL = "opentwine_answer"
# Agents say "still working" every 5 s.
_ANSWER_TIMEOUT = 12.0
_COLLECT_TIMEOUT = 8.0
_ABANDONED = 60.0
_MOST_UNREAD = 16


async def ask(
    database: Database, notifications: Notifications, host: str, what: Ask
) -> AsyncGenerator[Answer, None]:
    """Yields answers up to the one that is `done`. Closing it early tells the agent to stop."""
    question = Question(id=uuid.uuid4().hex, ask=what)
    try:
        with notifications.watch(ANSWER_CHANNEL, [question.id]) as watch:
            await database.call(_post, {host: question})
            deadline, waiting, last = time.monotonic() + _COLLECT_TIMEOUT, True, 0
            while True:
                await watch.wait(1)
                answers, uncollected = await database.call(_take_answers, question.id)
                for answer in answers:
                    if answer.number is not None and answer.number <= last:
                        continue
                    last = answer.number or 0
                    yield answer
                    if answer.done:
                        return
                if answers or waiting != uncollected:
                    deadline, waiting = time.monotonic() + _ANSWER_TIMEOUT, uncollected
                elif time.monotonic() > deadline:
                    raise Unavailable(f"the agent on {host} is not answering")
    finally:
        with anyio.CancelScope(shield=True), suppress(Unavailable):
            await database.call(_withdraw, [question.id])


async def ask_brokers(
    database: Database,
    notifications: Notifications,
    queries: Mapping[str, LiveQuery],
    timeout: float,
) -> list[LiveData]:
    """Asks each broker its query, and returns the answers that come in time."""
    if not queries:
        return []
    questions = {
        broker_address(broker): LiveQuestion(id=uuid.uuid4().hex, query=query)
        for broker, query in queries.items()
    }
    ids, deadline = [each.id for each in questions.values()], time.monotonic() + timeout
    answers: list[LiveData] = []
    try:
        with notifications.watch(ANSWER_CHANNEL, ids) as watch:
            await database.call(_post, questions)
            while len(answers) < len(ids) and (left := deadline - time.monotonic()) > 0:
                await watch.wait(left)
                answers += await database.call(_take_live_data, ids)
    finally:
        with anyio.CancelScope(shield=True), suppress(Unavailable):
            await database.call(_withdraw, ids)
    return answers


def broker_address(broker: str) -> str:
    """It stands in a question in place of a host. No host can have this name."""
    return f"broker/{broker}"


def _post(tx: Transaction, questions: Mapping[str, Question | LiveQuestion]) -> None:
    rows = [{"id": q.id, "host": to, "body": q.model_dump_json()} for to, q in questions.items()]
    tx.insert(control.RelayQuestion, rows)
    tx.notify(QUESTION_CHANNEL, questions)


def _take_live_data(tx: Transaction, questions: list[str]) -> list[LiveData]:
    query = "DELETE FROM relay_answers WHERE question = ANY(%(ids)s) RETURNING body"
    return [LiveData.model_validate_json(body) for body in tx.values(query, ids=questions)]


def _take_answers(tx: Transaction, question: str) -> tuple[list[Answer], bool]:
    uncollected = tx.value(
        "UPDATE relay_questions SET wanted_at = %(now)s WHERE id = %(id)s RETURNING body != ''",
        now=tx.now,
        id=question,
    )
    rows = tx.tuples(
        "DELETE FROM relay_answers WHERE question = %(id)s RETURNING id, body", id=question
    )
    return [Answer.model_validate_json(body) for _, body in sorted(rows)], bool(uncollected)


def _withdraw(tx: Transaction, questions: list[str]) -> None:
    tx.execute("DELETE FROM relay_questions WHERE id = ANY(%(ids)s)", ids=questions)
    tx.execute("DELETE FROM relay_answers WHERE question = ANY(%(ids)s)", ids=questions)


def collect(
    tx: Transaction, hosts: Collection[str], broker: str | None = None
) -> list[tuple[str, str]]:
    """Hosts with their questions as JSON. Each is handed out once: a command must not run twice.

    A broker gets only those for the hosts that are attached to it, since its connection to any
    other is dead.
    """
    return tx.tuples(
        """UPDATE relay_questions q SET body = '' FROM (
            SELECT id, body FROM relay_questions r WHERE host = ANY(%(hosts)s) AND body != ''
                AND (%(broker)s::text IS NULL
                    OR %(broker)s = (SELECT broker FROM beats WHERE host = r.host))
            FOR UPDATE SKIP LOCKED) old WHERE q.id = old.id RETURNING q.host, old.body""",
        hosts=list(hosts),
        broker=broker,
    )


def collect_queries(tx: Transaction, broker: str) -> list[LiveQuestion]:
    return [LiveQuestion.model_validate_json(b) for _, b in collect(tx, [broker_address(broker)])]


def answer_query(tx: Transaction, question: str, answer: LiveData) -> None:
    body = answer.model_dump_json(exclude_defaults=True)
    tx.insert(control.RelayAnswer, [{"question": question, "body": body}])
    tx.notify(ANSWER_CHANNEL, [question])


async def pass_on(database: Database, answer: Answer) -> bool:
    """Waits until the asker has room for an agent's answer. Returns whether it was wanted."""
    while (wanted := await database.call(_deliver, answer)) is None:
        await asyncio.sleep(0.1)
    return wanted


def _deliver(tx: Transaction, answer: Answer) -> bool | None:
    """Returns whether the answer is still wanted, or None if the asker has too many unread."""
    unread = tx.value(
        "SELECT (SELECT count(*) FROM relay_answers WHERE question = q.id) FROM relay_questions q "
        "WHERE id = %(id)s AND host = %(host)s AND wanted_at > %(since)s",
        id=answer.id,
        host=answer.host,
        since=tx.now - _ABANDONED,
    )
    if unread is None:
        return False
    if unread >= _MOST_UNREAD:
        return None
    tx.insert(control.RelayAnswer, [{"question": answer.id, "body": answer.model_dump_json()}])
    tx.notify(ANSWER_CHANNEL, [answer.id])
    return True


def sweep(tx: Transaction) -> None:
    """Removes the questions and answers of askers that have died."""
    tx.execute("DELETE FROM relay_questions WHERE wanted_at < %(since)s", since=tx.now - _ABANDONED)
    tx.execute("DELETE FROM relay_answers WHERE question NOT IN (SELECT id FROM relay_questions)")
