"""Turns a Compose project into job documents.

Every value that the conversion reads is marked. Whatever is left unmarked is reported, so no key
can be dropped silently, including one that a later Compose specification adds.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...schemas.errors import BadInput
from ...schemas.job_order import find_cycle
from ...schemas.mistakes import suggest
from .advice import advice_for
from .files import add_files_and_volumes, add_secrets, note_unshared_volumes
from .job import Job, Project, slug
from .loading import load_project
from .network import add_implied_ports, add_names, add_order, add_ports
from .nodes import Node, Notes
from .parts import add_init_steps, add_sidecars
from .process import add_health, add_process
from .scheduling import add_resources, add_scheduling

__all__ = ["Options", "convert"]


@dataclass(frozen=True)
class Options:
    # The variables of the shell, which win over those of `.env`.
    environment: Mapping[str, str] = field(default_factory=dict)
    env_files: Sequence[str] = ()
    profiles: Collection[str] = ()
    images: Mapping[str, str] = field(default_factory=dict)
    prefix: str = ""
    entitlement: str | None = None


def convert(paths: Sequence[str], options: Options) -> tuple[list[dict[str, Any]], list[str]]:
    """Returns valid jobs, and a sentence for each thing that differs. Raises BadInput."""
    notes = Notes()
    root = load_project(paths, options.env_files, options.environment, notes)
    services = _active_services(root, options, notes)
    _require_images(root, services, options.images)
    project = Project(root, notes, options.prefix, options.entitlement)
    for name, service in services.items():
        project.add_job(name, service)
    jobs = project.jobs.values()
    for job in jobs:
        add_order(job)
    if cycle := find_cycle({job.name: job.fields.get("after", []) for job in jobs}):
        first = next(job for job in jobs if job.name == cycle[0])
        first.service["depends_on"].fail(f"is a cycle: {' waits for '.join(cycle)}")
    for job in jobs:
        _add_image(job, options.images)
        add_process(job)
        add_health(job)
        add_ports(job)
        add_names(job)
        add_secrets(job)
        add_files_and_volumes(job)
        add_scheduling(job)
        add_resources(job)
        add_init_steps(job)
    every_service = list(jobs)
    add_sidecars(every_service)
    note_unshared_volumes(every_service)
    for job in jobs:
        add_implied_ports(job)
    documents = [job.finish() for job in jobs]
    for node in root.unread():
        notes.drop(node, advice_for(node.location))
    return documents, notes.sorted()


def _active_services(root: Node, options: Options, notes: Notes) -> dict[str, Node]:
    wanted = options.profiles or root.origin.variables.get("COMPOSE_PROFILES", "").split(",")
    services, known = {}, {"*"}
    for name, service in root["services"].entries().items():
        profiles = [each.text() for each in service["profiles"].items()]
        known.update(profiles)
        if service["provider"]:
            notes.drop(service, "a provider's service is not a container: set it up separately")
        elif profiles and {"*", *profiles}.isdisjoint(map(str.strip, wanted)):
            notes.drop(service, f"its profile is not active: pass --profile {profiles[0]}")
        else:
            services[name] = service
    for profile in sorted(set(options.profiles) - known):
        raise BadInput(f"--profile {profile}: no service has it: {suggest(profile, sorted(known))}")
    if not services:
        unused = ", ".join(sorted(known - {"*"}))
        advice = f"pass --profile with one of {unused}" if unused else "a Compose file lists them"
        root["services"].fail(f"there are none to import: {advice}")
    return services


def _require_images(root: Node, services: dict[str, Node], images: Mapping[str, str]) -> None:
    known = root["services"].entries()
    for name in sorted(images.keys() - known.keys()):
        raise BadInput(f"--image {name}=...: there is no such service: {suggest(name, known)}")
    problems = [
        service.describe(
            f"{'has only build' if service['build'] else 'has no image'}, and OpenTwine builds no "
            f"images: push one to a registry, and pass --image {name}=REGISTRY/{slug(name)}:TAG"
        )
        for name, service in services.items()
        if name not in images and not service["image"].text()
    ]
    if problems:
        raise BadInput("\n".join(problems))


def _add_image(job: Job, images: Mapping[str, str]) -> None:
    written = job.service["image"].text()
    image = images.get(job.service_name, written)
    job.set(("image",), image, job.service["image"])
    if build := job.service["build"]:
        job.notes.drop(build, f"OpenTwine builds no images: build and push {image} first")
