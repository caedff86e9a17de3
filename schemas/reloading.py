"""`on_change`: what happens to a running task when one of its files changes."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from .base import Spec
from .mistakes import Location, quoted, refuse
from .text_fields import Argument, Signal

if TYPE_CHECKING:
    from .task import TaskSpec

_FORMS = "use restart, ignore, {signal: HUP} or {command: [...]}"


class ReloadAction(Spec):
    signal: Signal | None = None
    command: list[Argument] | None = Field(default=None, min_length=1)

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        if (self.signal is None) == (self.command is None):
            raise ValueError(f"needs exactly one of signal and command: {_FORMS}")
        if self.signal == "KILL":
            refuse([(("signal",), "KILL would end the task: use on_change: restart")])
        return self


def _parse(value: Any) -> Any:
    """Left to itself, a union would report the mistakes of every form."""
    if isinstance(value, dict | ReloadAction):
        return ReloadAction.model_validate(value)
    if value not in ("restart", "ignore"):
        raise ValueError(f"{quoted(str(value))} is not a choice: {_FORMS}")
    return value


OnChange = Annotated[Literal["restart", "ignore"] | ReloadAction, BeforeValidator(_parse)]


def reloadable_files(spec: "TaskSpec") -> dict[str, OnChange]:
    """By path, the files and secrets that can change while the task runs."""
    files = {path: file.on_change for path, file in spec.files.items()}
    files |= {use.file: use.on_change for use in spec.secrets.values() if use.file}
    return {path: choice for path, choice in files.items() if choice != "restart"}


def reload_commands(spec: "TaskSpec") -> Iterator[tuple[Location, list[str]]]:
    for field in ("files", "secrets"):
        for name, entry in getattr(spec, field).items():
            if isinstance(entry.on_change, ReloadAction) and entry.on_change.command:
                yield (field, name, "on_change", "command"), entry.on_change.command


def restart_part(spec: "TaskSpec") -> "TaskSpec":
    """The task's fields without what a reload can change. Any change to the rest is a restart."""
    blank = {"on_change": "ignore"}
    no_text = blank | {"text": "", "template": False}
    files = {
        path: file if file.on_change == "restart" else file.model_copy(update=no_text)
        for path, file in spec.files.items()
    }
    secrets = {
        name: use if use.on_change == "restart" else use.model_copy(update=blank)
        for name, use in spec.secrets.items()
    }
    return spec.task_part().model_copy(update={"files": files, "secrets": secrets})
