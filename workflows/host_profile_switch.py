"""Gives hosts their pool's profile: when they join it, and when the profile changes."""

from temporalio import workflow

from ..activities.profiles import (
    choose_hosts,
    hosts_are_drained,
    mark_ready,
    note_progress,
    quarantine,
    request_profile,
)
from ..schemas import names
from ..schemas.messages.host_steps import APPLY_PROFILE, ProfileOutcome
from ..schemas.messages.procedures import ProfileReply, ProfileRequest
from . import calls
from .procedure import Procedure

_ASK_AGAIN = 2.0


@workflow.defn
class ProfileRollout(Procedure):
    """Starts a pool's switches, a few at a time. It ends when every host has the profile."""

    kind = names.PROFILE_ROLLOUT

    @workflow.run
    async def run(self, pool: str) -> None:
        while batches := await self.until(choose_hosts):
            await self.start_children(HostProfileSwitch, batches)


@workflow.defn
class HostProfileSwitch(Procedure):
    """Switches a batch of empty hosts, or one host that runs tasks."""

    kind = names.PROFILE_SWITCH

    @workflow.run
    async def run(self, batch: str) -> None:
        await self.until(hosts_are_drained)
        while requests := await self.until(request_profile):
            replies = await calls.together(map(_apply_and_verify, requests))
            verified, failed, working = (
                [reply for reply in replies if reply.state == state]
                for state in ("verified", "failed", "working")
            )
            if verified:
                await self.step(mark_ready, verified)
            if working:
                failed += await self.step(note_progress, working)
            if failed:
                await self.step(quarantine, failed)
            if working:
                await self.wait(_ASK_AGAIN, f"{len(working)} host(s) are applying the profile")


async def _apply_and_verify(each: ProfileRequest) -> ProfileReply:
    """The agent applies the profile and reads it back. If that fails, the agent rolls back."""
    reply = ProfileReply(host=each.host, generation=each.request.generation)
    what = f"profile {each.request.profile.name}" if each.request.profile else "its own settings"
    try:
        reply.outcome = await calls.on_host(
            each.host,
            APPLY_PROFILE,
            ProfileOutcome,
            each.request,
            summary=f"apply and verify {what} on {each.host}",
            timeout=20,
        )
    except calls.NoReply as error:
        reply.silence = str(error)
    return reply
