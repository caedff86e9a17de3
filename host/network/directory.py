"""The names that each entitlement's private tasks can use, and their virtual addresses.

A name keeps its address for as long as the entitlement has a private task on this host, because a
client may have resolved it only once. All of it is saved, so it works without a server.
"""

import asyncio
import logging
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from pydantic import Field, ValidationError

from ...schemas.base import Message
from ...schemas.messages.agent_api import KnownNames, Member, NamedJob, NamesUpdate
from ..files import write_atomically
from .settings import NAMES

log = logging.getLogger(__name__)


class NameBook(Message):
    """One entitlement's names."""

    # None until a server has answered.
    private: bool | None = None
    jobs: dict[str, NamedJob] = Field(default_factory=dict)
    # Includes names that are gone, which get the same address if they return.
    addresses: dict[str, str] = Field(default_factory=dict)

    @property
    def is_closed(self) -> bool:
        """An entitlement counts as private until a server has said otherwise."""
        return self.private is not False

    def names(self) -> dict[str, list[Member]]:
        """The tasks that each name reaches."""
        jobs = [job for _, job in sorted(self.jobs.items())]
        whole = [(job.job, job) for job in jobs]
        whole += [(alias, job) for job in jobs for alias in job.aliases]
        found: dict[str, list[Member]] = {}
        # Where two are spelled alike, a job's name comes before an alias, and both before a member.
        for name, job in whole:
            found.setdefault(name, [member for member in job.members if member.healthy])
        for name, job in whole:
            for index, members in _members(job):
                found.setdefault(f"{name}-{index}", members)
        found.pop("localhost", None)
        return found

    def update(self, update: NamesUpdate) -> None:
        self.private = update.private
        self.jobs = {job: known for job, known in self.jobs.items() if job not in update.removed}
        self.jobs |= {job.job: job for job in update.changed}
        for name in self.names():
            if name not in self.addresses:
                self.addresses[name] = str(NAMES[len(self.addresses) + 1])


def _members(job: NamedJob) -> Iterator[tuple[int, list[Member]]]:
    """Healthy or not, because a cluster's members must reach each other to become healthy."""
    placed = {member.index: [member] for member in job.members}
    for index in sorted({*range(job.count), *placed}):
        yield index, placed.get(index, [])


class Directory:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.books: dict[str, NameBook] = {}
        # Set when the host's rules and files may be out of date.
        self.changed = asyncio.Event()
        self._unsaved: set[str] = set()

    def open(self, entitlement: str) -> None:
        """Begins to keep an entitlement's names, from those that were saved."""
        if entitlement in self.books:
            return
        path = self._folder / f"{entitlement}.json"
        self.books[entitlement] = NameBook()
        try:
            self.books[entitlement] = NameBook.model_validate_json(path.read_bytes())
        except FileNotFoundError:
            pass
        except ValidationError:
            log.error("%s is damaged: its names may get new addresses", path)

    def keep_only(self, entitlements: Collection[str]) -> None:
        self.books = {name: book for name, book in self.books.items() if name in entitlements}
        for path in self._folder.glob("*.json"):
            if path.stem not in entitlements:
                path.unlink()

    def has_heard_of(self, entitlement: str) -> bool:
        return entitlement in self.books and self.books[entitlement].private is not None

    def known(self) -> dict[str, KnownNames]:
        return {
            entitlement: KnownNames(
                private=book.private, jobs={name: job.version for name, job in book.jobs.items()}
            )
            for entitlement, book in self.books.items()
        }

    def update(self, updates: Iterable[NamesUpdate]) -> None:
        for update in updates:
            if book := self.books.get(update.entitlement):
                book.update(update)
                self._unsaved.add(update.entitlement)
                self.changed.set()

    async def save(self) -> None:
        while self._unsaved:
            entitlement = self._unsaved.pop()
            if book := self.books.get(entitlement):
                path, data = self._folder / f"{entitlement}.json", book.model_dump_json().encode()
                try:
                    self._folder.mkdir(parents=True, exist_ok=True)
                    await asyncio.to_thread(write_atomically, path, data)
                except OSError:
                    self._unsaved.add(entitlement)
                    raise
