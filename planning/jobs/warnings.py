"""What is valid in a job that is being applied, but probably not what its author meant."""

from ...schemas.job import JobSpec
from ...schemas.job_warnings import job_warnings
from ...schemas.plan import DocumentWarning
from ..gate.state import JobState
from . import privacy
from .model import Context


def warnings_for(state: JobState, context: Context, spec: JobSpec) -> list[DocumentWarning]:
    """`plan`, `apply` and its check all return these. Add here those that need the database."""
    found = job_warnings(spec) + privacy.warnings(state, context, spec)
    for position, name in enumerate(spec.after):
        if name not in context.prerequisites:
            message = f"there is no job {name}, so this one waits until that is applied"
            found.append(DocumentWarning.about(spec, ("after", position), message))
    return found
