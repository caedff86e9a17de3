"""What the steps of `HostProfileSwitch` and `GlobalRollout` take and return."""

from ..base import Message
from .host_steps import ApplyProfile, ProfileOutcome


class ProfileRequest(Message):
    host: str
    request: ApplyProfile


class ProfileReply(Message):
    host: str
    generation: int
    outcome: ProfileOutcome | None = None
    # Why there is no outcome, as the end of a sentence about the agent.
    silence: str = ""

    @property
    def state(self) -> str:
        return self.outcome.state if self.outcome else "working"


class Regions(Message):
    """A global rollout, and the regions that it has yet to change, in order."""

    id: int
    names: list[str]
