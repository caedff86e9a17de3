"""Builds the `Launch` that an agent needs for each attempt. It gets none for other hosts."""

from dataclasses import replace

from pydantic import SecretStr

from ...planning.gate.inputs import Unresolved
from ...schemas.errors import Conflict
from ...schemas.messages.agent_api import Launch, LaunchRequest
from ...schemas.task import TaskSpec
from ..db import Transaction
from ..directory import homes
from .discovery import CURRENT_ATTEMPT, other_jobs, peers_of
from .revisions import read_revisions
from .secrets import read_secret


def require_agent(tx: Transaction, name: str, agent_id: str) -> str:
    """Returns the host's address."""
    host = tx.row("SELECT address, agent_id FROM hosts WHERE name = %(name)s", name=name)
    if host is None or host.agent_id != agent_id:
        raise Conflict(f"another agent has the name {name}")
    return str(host.address)


def launches_for(tx: Transaction, key: SecretStr | None, request: LaunchRequest) -> list[Launch]:
    address = require_agent(tx, request.host, request.agent_id)
    tx = homes.of_job(tx, request.job)
    asked = {(attempt.index, attempt.generation) for attempt in request.attempts}
    rows = tx.rows(
        f"""SELECT a.index, a.generation, a.revision, a.ports, a.gpus, t.replacement, t.joining,
            (SELECT volume_id FROM placements WHERE (job, index, host) = (t.job, t.index, t.host))
        FROM tasks t, {CURRENT_ATTEMPT} WHERE t.job = %(job)s AND t.index = ANY(%(indexes)s)
            AND t.host = %(host)s AND t.serving AND t.attached""",
        indexes=[index for index, _ in asked],
        job=request.job,
        host=request.host,
    )
    rows = [row for row in rows if (row.index, row.generation) in asked]
    entitlement = tx.value("SELECT entitlement FROM jobs WHERE name = %(job)s", job=request.job)
    launches = []
    for _, revision in read_revisions(tx, {(request.job, row.revision) for row in rows}):
        wanted, spec = revision.references, revision.spec
        tasks = peers_of(tx, [request.job])[request.job] if wanted.lists_tasks else []
        sources = replace(other_jobs(tx, [wanted]).seen_by(entitlement), tasks=tasks)
        try:
            sources.digest(wanted)
        except Unresolved:
            # A job that it refers to has just gone. The start is retried until that job is back.
            continue
        files_version = sources.files_version(revision)
        for name in wanted.placed_jobs - wanted.listed_jobs:
            sources.jobs[name].tasks = []
        own = [row._asdict() for row in rows if row.revision == revision.number]
        secrets = {
            name: read_secret(tx, key, spec.entitlement, name, version)
            for name, version in revision.secret_versions.items()
        }
        job_fields = {k: v for k, v in spec.document().items() if k not in TaskSpec.model_fields}
        job_fields["on_host_lost"] = spec.on_host_lost  # The task part has the default filled in.
        if spec.copies_on_move or spec.backups:
            job_fields["volumes"] = spec.document()["volumes"]  # The task part lacks these two.
        launches += [
            Launch(
                **row,
                job=request.job,
                spec=spec.task_part(),
                job_fields=job_fields,
                image_digest=revision.image_digest,
                other_digests=revision.other_digests,
                host=request.host,
                address=address,
                tasks=tasks,
                healthy=sources.healthy,
                files_version=files_version,
                jobs=sources.jobs,
                secrets=secrets,
            )
            for row in own
        ]
    return launches
