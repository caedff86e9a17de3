"""The base of every controller, and the two answers that it can give."""

import asyncio
import inspect
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Iterable, Mapping

from ..schemas.taskcontrol import Action, Operation, Request, Response


class Controller(ABC):
    """Subclass this and write `decide`.

    OpenTwine may decline an operation that you approved and offer it again, and your process may
    restart between two calls. So decide from the request and from the service itself, never from an
    earlier answer.
    """

    @abstractmethod
    def decide(self, request: Request) -> Response | Awaitable[Response]:
        """Return `approve(...)` or `hold(...)`. May be `async`; if not, it runs in a thread."""

    async def respond(self, request: Request) -> Response:
        answer: object
        if inspect.iscoroutinefunction(self.decide):
            answer = self.decide(request)
        else:
            answer = await asyncio.to_thread(self.decide, request)
        if inspect.isawaitable(answer):
            answer = await answer
        if not isinstance(answer, Response):
            raise TypeError(
                f"{type(self).__name__}.decide returned {type(answer).__name__}: "
                "return approve(...) or hold(...)"
            )
        return answer


def approve(
    operations: Operation | Iterable[Operation],
    reason: str | None = None,
    *,
    actions: Mapping[str, Action] | None = None,
    retry_after: float | None = None,
    last: Iterable[int] = (),
) -> Response:
    """Approve these, in order of preference. `reason` is shown for the operations that wait.

    `last` names the tasks whose hosts a maintenance should take last.
    """
    chosen = [operations] if isinstance(operations, Operation) else operations
    return Response(
        ack=[operation.id for operation in chosen],
        reason=reason,
        actions=dict(actions) if actions else None,
        retry_after=retry_after,
        last=list(last) or None,
    )


def hold(
    reason: str,
    *,
    actions: Mapping[str, Action] | None = None,
    retry_after: float | None = None,
    last: Iterable[int] = (),
) -> Response:
    """Approve nothing, and say why."""
    return approve([], reason, actions=actions, retry_after=retry_after, last=last)


def name_tasks(indexes: Iterable[int]) -> str:
    """`task 3` or `tasks 1, 2`, cut short so that it fits in a reason."""
    ordered = sorted(set(indexes))
    shown = ", ".join(map(str, ordered[:8]))
    rest = f" and {len(ordered) - 8} more" if len(ordered) > 8 else ""
    return f"task{'s' if len(ordered) != 1 else ''} {shown}{rest}"
