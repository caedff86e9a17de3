"""A probe whose script is in the job's `files` can run only in a task that has that file."""

from ...schemas.job import JobSpec
from ...schemas.references import controller_commands


def missing_scripts(command: list[str], wanted: JobSpec, running: JobSpec) -> list[str]:
    """The files that the command names, and that a task gets only with its next restart."""
    new = wanted.files.keys() - running.files.keys()
    return sorted(path for path in new if any(path.rpartition("/")[2] in word for word in command))


def command_for(command: list[str], wanted: JobSpec, running: JobSpec) -> list[str] | None:
    """What to run in a task in place of one of the probe's commands.

    A task that lacks the script is asked as its own revision would ask it. None: it is not asked.
    """
    if not missing_scripts(command, wanted, running):
        return command
    own = _probe_commands(running)
    fields = [field for field, words in _probe_commands(wanted).items() if words == command]
    if not fields:
        return command
    earlier = own.get(fields[0])
    return earlier if earlier != command else None


def note_on_scripts(wanted: JobSpec, running: JobSpec) -> str:
    """For `tw plan` and `tw apply`. Empty unless the running tasks cannot be asked."""
    for command in _probe_commands(wanted).values():
        if command_for(command, wanted, running) is None:
            script = missing_scripts(command, wanted, running)[0]
            return f"tasks get {script} when they restart, so they restart without running it"
    return ""


def _probe_commands(spec: JobSpec) -> dict[tuple[str, ...], list[str]]:
    controller = spec.controller
    return controller_commands(controller) if controller and controller.builtin == "probe" else {}
