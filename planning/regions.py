"""What follows for a global rollout from its regions' answers.

One region changes at a time: roll out, bake, then the next. After a failure no further region is
touched, and with `auto_revert` the regions that were changed are reverted, the latest first.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate, Literal, ParamSpec

from ..schemas.job import JobSpec, Region
from ..schemas.messages.regions import GlobalProgress, RegionRequest, RegionStatus, Stage
from ..schemas.units import format_duration

# Some task of a large job always crashes, so a bake tolerates one fault for this many tasks.
_TASKS_PER_FAULT = 100
_QUICKEST, _SLOWEST = 0.5, 10.0


Phase = Literal["pending", "rolling", "baking", "to_revert", "reverting"]
Arguments = ParamSpec("Arguments")


def regional_spec(spec: JobSpec, region: Region) -> dict[str, Any]:
    document = spec.to_apply()
    del document["regions"]
    return document if region.count is None else document | {"count": region.count}


def new_progress(spec: JobSpec, *, proven: bool) -> GlobalProgress:
    stages = [
        Stage(region=each.name, count=regional_spec(spec, each)["count"], bake=each.bake)
        for each in spec.regions
    ]
    return GlobalProgress(regions=stages, auto_revert=spec.update.auto_revert, proven=proven)


def current_stage(progress: GlobalProgress) -> Stage | None:
    if progress.state == "running":
        return next((stage for stage in progress.regions if stage.state != "done"), None)
    if progress.state == "reverting":
        return next(iter(to_revert(progress)), None)
    return None


def to_revert(progress: GlobalProgress) -> list[Stage]:
    stages = reversed(progress.regions) if progress.state == "reverting" else ()
    return [stage for stage in stages if stage.state == "reverting" or stage.previous is not None]


def is_in_phase(progress: GlobalProgress, region: str, phase: Phase) -> bool:
    """Whether this is the current region, and this is its next phase."""
    stage = current_stage(progress)
    if stage is None or stage.region != region:
        return False
    must_revert = progress.state == "reverting" and stage.state != "reverting"
    return phase == ("to_revert" if must_revert else stage.state)


def request_for(
    progress: GlobalProgress,
    spec: JobSpec,
    region: str,
    phase: Phase,
    *,
    author: str,
    by_admin: bool,
    nonce: str,
) -> RegionRequest | None:
    """What to ask of the region, if it is in this phase. `nonce` makes a repeat harmless."""
    stage = current_stage(progress)
    if stage is None or not is_in_phase(progress, region, phase):
        return None
    own = spec.regions[progress.regions.index(stage)]
    return RegionRequest(
        job=spec.name,
        entitlement=spec.entitlement,
        author=author,
        by_admin=by_admin,
        request_id=nonce + ("-revert" if phase == "to_revert" else ""),
        spec=regional_spec(spec, own) if phase == "pending" else None,
        revert_to=stage.previous if phase == "to_revert" else None,
        revision=stage.revision,
        rollout=stage.rollout,
    )


def _transition(
    change: Callable[Concatenate[GlobalProgress, Stage, Arguments], None],
) -> Callable[Concatenate[GlobalProgress, Arguments], GlobalProgress]:
    """Gives the function a copy to change, and the current region's stage."""

    @wraps(change)
    def run(
        before: GlobalProgress, /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> GlobalProgress:
        progress = before.model_copy(deep=True)
        if stage := current_stage(progress):
            change(progress, stage, *args, **kwargs)
        if progress.is_open and current_stage(progress) is None:
            progress.state = "succeeded" if progress.state == "running" else "failed"
        return progress

    return run


@_transition
def after_refusal(progress: GlobalProgress, stage: Stage, now: float, why: str) -> None:
    if progress.state == "reverting":
        stage.state, stage.previous, stage.reason = "failed", None, f"its revert was refused: {why}"
    else:
        _fail(progress, stage, why)


@_transition
def after_silence(progress: GlobalProgress, stage: Stage, now: float, why: str) -> None:
    """A region that does not answer has not failed: it may be doing fine."""
    stage.reason = f"waits for the region to answer: {why}"


@_transition
def call_off(progress: GlobalProgress, stage: Stage, why: str) -> None:
    _call_off(progress, why)


def _call_off(progress: GlobalProgress, why: str) -> None:
    """Ends the global rollout. A region's own rollout that is under way goes on."""
    progress.state, progress.reason = "failed", why
    for stage in progress.regions:
        if stage.state == "pending":
            stage.state, stage.reason = "skipped", ""
        elif stage.state in ("rolling", "baking", "reverting"):
            stage.reason = "no longer followed"


@_transition
def after_submission(
    progress: GlobalProgress, stage: Stage, status: RegionStatus, now: float
) -> None:
    stage.state, stage.revision, stage.rollout = "rolling", status.revision, status.rollout
    stage.previous, stage.healthy, stage.count = status.previous, status.healthy, status.count
    stage.reason = status.reason
    if progress.proven and not status.changed and status.rollout is None:
        stage.state, stage.reason = "done", status.reason or "unchanged"


@_transition
def follow_rollout(
    progress: GlobalProgress, stage: Stage, status: RegionStatus, now: float
) -> None:
    if _is_rolled_out(progress, stage, status):
        stage.state, stage.bake_ends = "baking", now + stage.bake
        stage.restarts_seen = status.restarts


def _is_rolled_out(progress: GlobalProgress, stage: Stage, status: RegionStatus) -> bool:
    stage.healthy, stage.count, stage.reason = status.healthy, status.count, status.reason
    if status.state in ("reverted", "displaced"):
        stage.previous = None
    if status.state in ("failed", "reverted", "displaced"):
        _fail(progress, stage, status.reason)
    return status.state == "rolled_out"


@_transition
def follow_bake(progress: GlobalProgress, stage: Stage, status: RegionStatus, now: float) -> None:
    if not _is_rolled_out(progress, stage, status):
        return
    # Counted by the region, so a crash between two checks is not missed.
    stage.crashes += max(0, status.restarts - stage.restarts_seen)
    stage.restarts_seen = status.restarts
    tolerated = status.count // _TASKS_PER_FAULT
    if stage.bake and stage.crashes > tolerated:
        _fail(progress, stage, f"its tasks crashed {stage.crashes} time(s) during the bake")
    elif stage.bake and status.unwell > tolerated:
        _fail(progress, stage, f"{status.unwell} task(s) became unhealthy during the bake")
    elif now < (stage.bake_ends or 0):
        stage.reason = f"must stay healthy for {format_duration(stage.bake)}"
    elif stage.bake and status.missing > tolerated:
        stage.reason = f"the bake ends once {status.missing} task(s) are back"
    else:
        stage.state, stage.reason = "done", ""


@_transition
def follow_revert(progress: GlobalProgress, stage: Stage, status: RegionStatus, now: float) -> None:
    stage.healthy, stage.count = status.healthy, status.count
    if stage.state != "reverting":
        stage.state, stage.revision, stage.rollout = "reverting", status.revision, status.rollout
    if status.state == "rolling":
        stage.reason = status.reason
        return
    if status.state == "rolled_out":
        stage.state, stage.reason = "reverted", f"back at revision {stage.previous}"
    else:
        stage.state, stage.reason = "failed", f"its revert did not finish: {status.reason}"
    stage.previous = None


def _fail(progress: GlobalProgress, stage: Stage, why: str) -> None:
    stage.state, stage.reason = "failed", why
    _call_off(progress, f"{stage.region}: {why}")
    if progress.auto_revert:
        progress.state = "reverting"
        for each in progress.regions:
            if each.state == "done" and each.previous is None:
                each.reason = "has no earlier revision to go back to"


def pause(progress: GlobalProgress, age: float, now: float) -> float | None:
    """The seconds until the region is asked again."""
    stage = current_stage(progress)
    if stage is None:
        return None
    usual = min(max(age / 30, _QUICKEST), _SLOWEST)
    remaining = (stage.bake_ends or 0) - now
    return min(usual, remaining) if stage.state == "baking" and remaining > 0 else usual


def summary(progress: GlobalProgress) -> str:
    def named(state: str) -> str:
        return ", ".join(stage.region for stage in progress.regions if stage.state == state)

    if progress.state == "succeeded":
        return f"rolled out in {named('done')}"
    parts = [f"{'superseded' if progress.state == 'superseded' else 'failed'}: {progress.reason}"]
    if progress.state == "running":
        parts = []
    if stage := current_stage(progress):
        doing = "reverting" if progress.state == "reverting" else stage.state
        place = f"{stage.region} ({progress.regions.index(stage) + 1} of {len(progress.regions)})"
        parts += [f"{place}: {doing}, {stage.healthy}/{stage.count} healthy", stage.reason]
    else:
        for state, words in (
            ("reverted", "reverted"),
            ("done", "stays in"),
            ("skipped", "spared"),
        ):
            parts.append(named(state) and f"{words} {named(state)}")
    return "; ".join(filter(None, parts))
