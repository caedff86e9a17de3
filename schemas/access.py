"""Who is calling, and what they may do."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from .errors import Forbidden

Role = Literal["admin", "operator", "reader", "controller", "host", "join"]


@dataclass(frozen=True)
class Caller:
    token_id: str
    # Shown as the author of changes.
    name: str
    role: Role
    # Limits an operator, a reader or a controller to one entitlement.
    entitlement: str | None = None
    host: str | None = None

    def may_read(self, entitlement: str) -> bool:
        return self.role != "host" and self.entitlement in (None, entitlement)

    def may_manage(self, entitlement: str) -> bool:
        return self.role in ("admin", "operator") and self.entitlement in (None, entitlement)

    def require_reader(self, entitlement: str | None = None) -> None:
        """Without an entitlement, checks access to what belongs to no team, such as hosts."""
        if self.role == "host" or (entitlement and not self.may_read(entitlement)):
            raise Forbidden(f"{self._described} may not read this")

    def require_manager(self, entitlement: str) -> None:
        if not self.may_manage(entitlement):
            raise Forbidden(f"{self._described} may not change entitlement {entitlement}'s jobs")

    def require_fleet_operator(self, what: str) -> None:
        if self.role not in ("admin", "operator") or self.entitlement:
            raise Forbidden(f"{self._described} may not {what}")

    def require_admin(self, what: str) -> None:
        if self.role != "admin":
            raise Forbidden(f"only an admin may {what}")

    def require_host(self, host: str) -> None:
        if self.role != "host" or self.host != host:
            raise Forbidden(f"{self._described} is not the token of host {host}")

    @property
    def _described(self) -> str:
        scope = self.entitlement or self.host
        return f"this {self.role} token" + (f" (for {scope})" if scope else "")


# The control plane acting by itself, and clients that reach Temporal without the gateway.
SYSTEM = Caller(token_id="", name="opentwine", role="admin")


def may_see(entitlements: Collection[str], private_to: str | None) -> bool:
    """Whether these entitlements' tasks may know where a job's tasks are.

    `private_to` is that job's entitlement, if the entitlement is private.
    """
    return private_to is None or private_to in entitlements
