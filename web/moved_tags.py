"""Adds to a plan that an image's tag now points at another image than the job runs.

A host looks the tag up, because only hosts have the registries' logins and the local images.
"""

import asyncio
from collections.abc import Sequence

from ..schemas.access import Caller
from ..schemas.errors import Refusal, Unavailable
from ..schemas.job import JobSpec
from ..schemas.messages.relay import LookUpImage
from ..schemas.plan import Plan
from ..store.views.images import pinned_image
from .context import Services
from .relay import read_from_agent

# For the whole plan, so that a registry that is down cannot hold it up for long.
_TIMEOUT = 15.0
_PARALLEL_LOOKUPS = 16


async def note_moved_tags(
    services: Services, caller: Caller, plans: Sequence[tuple[JobSpec, Plan]]
) -> None:
    limit = asyncio.Semaphore(_PARALLEL_LOOKUPS)
    deadline = asyncio.get_running_loop().time() + _TIMEOUT

    async def check(spec: JobSpec, image: str, plan: Plan) -> None:
        async with limit:
            if (pinned := await services.run(pinned_image, caller, spec, image)) is None:
                return
            try:
                async with asyncio.timeout_at(deadline):
                    digest = await _look_up(services, pinned.host, spec.name, image)
            except (Refusal, TimeoutError) as error:
                why = str(error) or "the lookup took too long"
                plan.notes.append(f"it is not known whether the tag {image} has changed: {why}")
                return
        if digest != pinned.digest:
            effect = "applying this rolls that out"
            if pinned.is_kept:
                effect = "applying this keeps the old one; to roll it out, use a new tag"
                effect += f" or write image: {image}@{digest}"
            runs = f"the job runs {pinned.digest}"
            plan.notes.append(
                f"the tag {image} now points at another image, {digest} ({runs}): {effect}"
            )

    tagged = [(s, image, p) for s, p in plans for image in s.images if "@sha256:" not in image]
    await asyncio.gather(*(check(*each) for each in tagged))


async def _look_up(services: Services, host: str | None, job: str, image: str) -> str:
    if host is None:
        raise Unavailable("no host that has run the job can look it up")
    output = await read_from_agent(services, host, LookUpImage(job=job, image=image), 100)
    return output.decode(errors="replace")
