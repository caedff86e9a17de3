"""The demo's output: numbered chapters, and events as they are logged."""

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
        self._shown: set[int] = set()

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
        """Prints a line with the time since the chapter began."""
        self.detail(f"{(at or time.time()) - self._began:5.1f}s  {text}")

    def show_events(self, client: Client, wording: Callable[[EventView], str | None]) -> None:
        """Prints this chapter's new events, except those for which `wording` returns None."""
        recent = list(client.events.list(limit=_RECENT_EVENTS))
        for event in reversed(recent):
            at = event.at.timestamp()
            if event.id not in self._shown and at >= self._began and (text := wording(event)):
                self.moment(text, at)
        self._shown = {event.id for event in recent}
