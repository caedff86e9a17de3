"""A global rollout's next step.

One region changes at a time: roll out, bake, then the next. After a failure no further region is
touched, and with `auto_revert` those that were are taken back, the latest first.
"""

from typing import Any

from ..schemas.job import JobSpec, Region
from ..schemas.messages.regions import Journey, Leg, Sighting
from ..schemas.units import format_duration

# In a large job something always crashes: a bake forgives one task in this many.
_TASKS_PER_FAULT = 100
_QUICKEST, _SLOWEST = 0.5, 10.0


def regional_spec(spec: JobSpec, region: Region) -> dict[str, Any]:
    document = spec.document()
    del document["regions"]
    return document if region.count is None else document | {"count": region.count}


def set_out(spec: JobSpec, *, proven: bool) -> Journey:
    legs = [
        Leg(region=each.name, count=regional_spec(spec, each)["count"], bake=each.bake)
        for each in spec.regions
    ]
    return Journey(regions=legs, auto_revert=spec.update.auto_revert, proven=proven)


def current_leg(journey: Journey) -> Leg | None:
    if journey.state == "running":
        return next((leg for leg in journey.regions if leg.state != "done"), None)
    if journey.state == "reverting":
        return next((leg for leg in reversed(journey.regions) if _needs_revert(leg)), None)
    return None


def _needs_revert(leg: Leg) -> bool:
    return leg.state == "reverting" or leg.previous is not None


def wants_revert_order(journey: Journey, leg: Leg) -> bool:
    return journey.state == "reverting" and leg.state != "reverting"


def on_sighting(journey: Journey, leg: Leg, seen: Sighting, now: float) -> None:
    leg.healthy, leg.count = seen.healthy, seen.count
    if journey.state == "reverting":
        _follow_revert(leg, seen)
    else:
        _follow_rollout(journey, leg, seen, now)
    _conclude(journey)


def on_refusal(journey: Journey, leg: Leg, why: str) -> None:
    if journey.state == "reverting":
        leg.state, leg.previous, leg.reason = "failed", None, f"its revert was refused: {why}"
    else:
        _fail(journey, leg, why)
    _conclude(journey)


def on_silence(leg: Leg, why: str) -> None:
    """Silence is not failure: the region may be doing fine."""
    leg.reason = f"waits for the region to answer: {why}"


def call_off(journey: Journey, why: str) -> None:
    """Touches no region again. One that is rolling finishes by itself."""
    journey.state, journey.reason = "failed", why
    for leg in journey.regions:
        if leg.state == "pending":
            leg.state, leg.reason = "skipped", ""
        elif leg.state in ("rolling", "baking", "reverting"):
            leg.reason = "no longer followed"


def _follow_rollout(journey: Journey, leg: Leg, seen: Sighting, now: float) -> None:
    if leg.state == "pending":
        leg.state, leg.revision, leg.rollout = "rolling", seen.revision, seen.rollout
        leg.previous = seen.previous
        if journey.proven and not seen.changed and seen.rollout is None:
            leg.state, leg.reason = "done", seen.reason or "unchanged"
            return
    leg.reason = seen.reason
    if seen.state in ("reverted", "displaced"):
        leg.previous = None
    if seen.state in ("failed", "reverted", "displaced"):
        _fail(journey, leg, seen.reason)
    elif seen.state == "rolled_out":
        _bake(journey, leg, seen, now)


def _bake(journey: Journey, leg: Leg, seen: Sighting, now: float) -> None:
    if leg.bake_ends is None:
        leg.state, leg.bake_ends, leg.restarts_seen = "baking", now + leg.bake, seen.restarts
    # Counted by the region, so a crash between two looks is not missed.
    leg.crashes += max(0, seen.restarts - leg.restarts_seen)
    leg.restarts_seen = seen.restarts
    forgiven = seen.count // _TASKS_PER_FAULT
    if leg.bake and leg.crashes > forgiven:
        _fail(journey, leg, f"its tasks crashed {leg.crashes} time(s) during the bake")
    elif leg.bake and seen.unwell > forgiven:
        _fail(journey, leg, f"{seen.unwell} task(s) became unhealthy during the bake")
    elif now < leg.bake_ends:
        leg.reason = f"must stay healthy for {format_duration(leg.bake)}"
    elif leg.bake and seen.missing > forgiven:
        leg.reason = f"the bake ends once {seen.missing} task(s) are back"
    else:
        leg.state, leg.reason = "done", ""


def _follow_revert(leg: Leg, seen: Sighting) -> None:
    if leg.state != "reverting":
        leg.state, leg.revision, leg.rollout = "reverting", seen.revision, seen.rollout
    if seen.state == "rolling":
        leg.reason = seen.reason
        return
    if seen.state == "rolled_out":
        leg.state, leg.reason = "reverted", f"back at revision {leg.previous}"
    else:
        leg.state, leg.reason = "failed", f"its revert did not finish: {seen.reason}"
    leg.previous = None


def _fail(journey: Journey, leg: Leg, why: str) -> None:
    leg.state, leg.reason = "failed", why
    call_off(journey, f"{leg.region}: {why}")
    if journey.auto_revert:
        journey.state = "reverting"
        for each in journey.regions:
            if each.state == "done" and each.previous is None:
                each.reason = "has no earlier revision to go back to"


def _conclude(journey: Journey) -> None:
    if journey.is_open and current_leg(journey) is None:
        journey.state = "succeeded" if journey.state == "running" else "failed"


def pause(journey: Journey, age: float, now: float) -> float | None:
    """Until the next look."""
    leg = current_leg(journey)
    if leg is None:
        return None
    usual = min(max(age / 30, _QUICKEST), _SLOWEST)
    remaining = (leg.bake_ends or 0) - now
    return min(usual, remaining) if leg.state == "baking" and remaining > 0 else usual


def summary(journey: Journey) -> str:
    def named(state: str) -> str:
        return ", ".join(leg.region for leg in journey.regions if leg.state == state)

    if journey.state == "succeeded":
        return f"rolled out in {named('done')}"
    parts = [f"{'superseded' if journey.state == 'superseded' else 'failed'}: {journey.reason}"]
    if journey.state == "running":
        parts = []
    if leg := current_leg(journey):
        doing = "reverting" if journey.state == "reverting" else leg.state
        place = f"{leg.region} ({journey.regions.index(leg) + 1} of {len(journey.regions)})"
        parts += [f"{place}: {doing}, {leg.healthy}/{leg.count} healthy", leg.reason]
    else:
        for state, words in (("reverted", "reverted"), ("done", "stays in"), ("skipped", "spared")):
            parts.append(named(state) and f"{words} {named(state)}")
    return "; ".join(filter(None, parts))
