"""Validation rules that involve several fields of a job. See also `task_rules.py`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from .mistakes import Location, Mistake, repeats
from .references import controller_commands, placeholder_paths, references
from .task_rules import undeclared_in
from .units import MIB, share_of

if TYPE_CHECKING:
    from .job import JobSpec


def job_mistakes(job: "JobSpec") -> Iterator[Mistake]:
    yield from _resources(job)
    yield from _type(job)
    yield from _surge(job)
    yield from _controller(job)
    for name, volume in job.volumes.items():
        if volume.copy_on_move and job.type != "service":
            yield ("volumes", name, "copy_on_move"), "is only for a service, whose tasks can move"
    for position, _ in repeats(enumerate(job.aliases)):
        yield ("aliases", position), "is listed twice"
    if "localhost" in job.aliases:
        yield ("aliases", job.aliases.index("localhost")), "localhost always means the task itself"
    for position, _ in repeats(enumerate(region.name for region in job.regions)):
        yield ("regions", position, "name"), "is listed twice"
    for position, _ in repeats(enumerate(job.after)):
        yield ("after", position), "is listed twice"
    if job.after and job.regions:
        yield ("after",), "cannot go with regions: apply the jobs one after another"
    if job.files and job.name in references(job, "restart").watched_jobs:
        cause = "a template that uses its own job's `healthy` would restart the job without end"
        yield ("files",), f"{cause}: give it an on_change, such as ignore"
    if job.name in job.after:
        yield ("after", job.after.index(job.name)), "is a cycle: a job cannot wait for itself"


def _resources(job: "JobSpec") -> Iterator[Mistake]:
    # To a cgroup, a limit of zero means no limit.
    if not job.resources.cpu:
        yield ("resources", "cpu"), "must be at least 1m"
    if job.resources.memory < MIB:
        yield ("resources", "memory"), "must be at least 1Mi"


def _type(job: "JobSpec") -> Iterator[Mistake]:
    if job.type != "batch":
        for field in ("gang", "retries", "schedule"):
            if getattr(job, field):
                yield (field,), "is only for jobs with type: batch"
    if job.type != "system":
        if job.placement.whole_fleet:
            yield ("placement", "whole_fleet"), "is only for jobs with type: system"
        return
    cause = "cannot go with type: system, which runs one task on each host"
    if job.autoscale:
        yield ("autoscale",), cause
    if job.update.surges:
        yield ("update", "max_surge"), cause
    if job.resources.gpu:
        yield ("resources", "gpu"), cause


def _surge(job: "JobSpec") -> Iterator[Mistake]:
    if not job.update.surges:
        return
    if job.volumes:
        cause = "an extra task would lack the volume's data: set it to 0 and update in place"
        yield ("update", "max_surge"), cause
    elif not share_of(job.update.max_unavailable, 1):
        used = references(job)
        if used.lists_tasks or job.name in used.listed_jobs or job.waits_for_fence:
            cause = (
                "must be above 0: a job cannot surge if its templates list its tasks, "
                "or with on_host_lost: wait"
            )
            yield ("update", "max_unavailable"), cause


def _controller(job: "JobSpec") -> Iterator[Mistake]:
    if job.controller is None:
        return
    ports = [("ports", name) for name in job.controller.ports_needed()]
    yield from undeclared_in(job, ("controller", "port"), ports)
    for location, words in controller_commands(job.controller).items():
        for position, word in enumerate(words):
            at: Location = ("controller", *location, position)
            yield from undeclared_in(job, at, placeholder_paths(word))
