"""Carries questions to agents and their answers back, between any two control-plane processes."""

import time
import uuid
from collections.abc import AsyncGenerator
from contextlib import suppress

import anyio

from ...schemas.errors import Unavailable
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
            await database.call(_post, host, question)
            deadline, waiting = time.monotonic() + _COLLECT_TIMEOUT, True
            while True:
                await watch.wait(1)
                answers, uncollected = await database.call(_take_answers, question.id)
                for answer in answers:
                    yield answer
                    if answer.done:
                        return
                if answers or waiting != uncollected:
                    deadline, waiting = time.monotonic() + _ANSWER_TIMEOUT, uncollected
                elif time.monotonic() > deadline:
                    raise Unavailable(f"the agent on {host} is not answering")
    finally:
        with anyio.CancelScope(shield=True), suppress(Unavailable):
            await database.call(_withdraw, question.id)


def _post(tx: Transaction, host: str, question: Question) -> None:
    tx.insert(
        control.RelayQuestion,
        [{"id": question.id, "host": host, "body": question.model_dump_json()}],
    )
    tx.notify(QUESTION_CHANNEL, [host])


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


def _withdraw(tx: Transaction, question: str) -> None:
    tx.execute("DELETE FROM relay_questions WHERE id = %(id)s", id=question)
    tx.execute("DELETE FROM relay_answers WHERE question = %(id)s", id=question)


def collect(tx: Transaction, host: str) -> list[Question]:
    """Each question is handed out once: a command must not run twice."""
    bodies = tx.values(
        """UPDATE relay_questions q SET body = '' FROM (
            SELECT id, body FROM relay_questions WHERE host = %(host)s AND body != ''
            FOR UPDATE SKIP LOCKED) old WHERE q.id = old.id RETURNING old.body""",
        host=host,
    )
    return [Question.model_validate_json(body) for body in bodies]


def deliver(tx: Transaction, answer: Answer) -> bool | None:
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
