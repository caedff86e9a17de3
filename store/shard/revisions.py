"""Reads revisions. Each spec is parsed only once."""

import json
from collections.abc import Collection
from copy import copy
from functools import lru_cache

from ...planning import records as r
from ...schemas.job import JobSpec
from ..db import Transaction

# SQL for each job `j` with its current revision `r`.
JOBS_AND_REVISIONS = "jobs j JOIN revisions r ON (r.job, r.number) = (j.name, j.revision)"


def read_revisions(
    tx: Transaction, wanted: Collection[tuple[str, int]]
) -> list[tuple[str, r.Revision]]:
    """By job and number."""
    found = []
    for row in tx.rows(
        "SELECT job, number, spec::text, task_version, image_digest, other_digests, "
        "secret_versions, renewed_by, author, note "
        "FROM unnest(%(jobs)s::text[], %(numbers)s::bigint[]) wanted(job, number) "
        "JOIN revisions USING (job, number) WHERE job = ANY(%(jobs)s)",
        jobs=[job for job, _ in wanted],
        numbers=[number for _, number in wanted],
    ):
        revision = copy(_parsed(row.spec))
        vars(revision).update(row._asdict(), spec=revision.spec)
        found.append((vars(revision).pop("job"), revision))
    return found


@lru_cache(maxsize=512)
def _parsed(spec: str) -> r.Revision:
    revision = r.Revision(0, JobSpec.model_validate(json.loads(spec)), 0)
    revision.references, revision.shape, revision.features  # noqa: B018 (computed once, for every copy)
    revision.restart_references, revision.reload_references, revision.reloads  # noqa: B018
    return revision
