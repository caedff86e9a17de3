"""What the demo says: numbered chapters, and the event log as it is written."""

import time
from collections.abc import Callable, Mapping

from ...schemas.views.events import EventView
from ...sdk.client import Client

_RECENT_EVENTS = 60


class Narrator:
    def __init__(self, say: Callable[[str], None], bold: bool) -> None:
        self._say = say
        self._bold = bold
        self._chapters = 0
        self._began = time.time()
        self._told: set[int] = set()

    def say(self, text: str = "") -> None:
        self._say(text)

    def chapter(self, title: str) -> None:
        self._chapters += 1
        self._began = time.time()
        heading = f"{self._chapters}. {title}"
        self.say()
        if self._bold:
            print(f"\x1b[1m{heading}\x1b[0m", flush=True)
        else:
            self.say(heading)

    def detail(self, text: str) -> None:
        self.say(f"   {text}")

    def fields(self, values: Mapping[str, str]) -> None:
        width = max(map(len, values))
        for name, value in values.items():
            self.detail(f"{name:{width}}  {value}")

    def moment(self, text: str, at: float | None = None) -> None:
        """With the time since the chapter began."""
        self.detail(f"{(at or time.time()) - self._began:5.1f}s  {text}")

    def retell(self, client: Client, wording: Callable[[EventView], str | None]) -> None:
        """The chapter's events that are new since the last call, and that have a wording."""
        recent = list(client.events.list(limit=_RECENT_EVENTS))
        for event in reversed(recent):
            at = event.at.timestamp()
            if event.id not in self._told and at >= self._began and (text := wording(event)):
                self.moment(text, at)
        self._told = {event.id for event in recent}
