"""People who sign in through OpenID Connect, and the rights that their groups give them."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator

from .base import Message
from .errors import Forbidden
from .units import check_name

PersonRole = Literal["admin", "operator", "reader"]
# The strongest comes first.
_ROLES: tuple[PersonRole, ...] = ("admin", "operator", "reader")
_LONGEST_NAME = 100


class Grant(Message):
    role: PersonRole
    entitlement: str | None = None

    @classmethod
    def parse(cls, text: str) -> "Grant":
        role, colon, entitlement = text.partition(":")
        if role not in _ROLES or (colon and role == "admin"):
            raise ValueError(
                f"{text!r} is not admin, operator, reader, operator:TEAM or reader:TEAM"
            )
        return cls(role=role, entitlement=check_name(entitlement) if colon else None)

    def __str__(self) -> str:
        return f"{self.role}:{self.entitlement}" if self.entitlement else self.role

    def covers(self, other: "Grant") -> bool:
        is_as_strong = _ROLES.index(self.role) <= _ROLES.index(other.role)
        return is_as_strong and self.entitlement in (None, other.entitlement)


GrantText = Annotated[str, AfterValidator(lambda text: str(Grant.parse(text)))]
Grants = Annotated[list[GrantText], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]


class Person(Message):
    # The provider's permanent id for them.
    subject: str
    name: str
    # None of these covers another.
    grants: list[Grant]

    def require(self, wanted: Grant) -> None:
        if not any(grant.covers(wanted) for grant in self.grants):
            held = ", ".join(map(str, self.grants))
            raise Forbidden(f"{self.name} may not sign in as {wanted}, only as {held}")


def _claim(claims: Mapping[str, Any], name: str) -> list[str]:
    """A claim's texts. Dots lead into a nested claim, unless a claim has that very name."""
    value: Any = claims
    for part in [name] if name in claims else name.split("."):
        value = value.get(part) if isinstance(value, Mapping) else None
    texts = value if isinstance(value, list) else [value]
    return [each for each in texts if isinstance(each, str) and each]


def _printable(text: str) -> str:
    return "".join(each if each.isprintable() else "\ufffd" for each in text)


def person_of(
    claims: Mapping[str, Any],
    name_claim: str,
    groups_claim: str,
    roles: Mapping[str, Iterable[str]],
) -> Person:
    """Raises `Forbidden` if none of their groups has a role."""
    if str(claims.get("email_verified")).lower() == "false":
        # Anyone could have entered that address.
        claims = {name: value for name, value in claims.items() if name != "email"}
    subject = _printable(str(claims["sub"]))
    name = _printable(next(iter(_claim(claims, name_claim)), subject))[:_LONGEST_NAME]
    groups = _claim(claims, groups_claim)
    if not groups:
        raise Forbidden(f"the provider named no group of {name} in the claim {groups_claim}")
    held = [*map(Grant.parse, sorted({each for group in groups for each in roles.get(group, ())}))]
    if not held:
        named = _printable(", ".join(groups))[:500]
        raise Forbidden(f"no group of {name} has a role here: ask an admin. The groups are {named}")
    strongest = [one for one in held if not any(g != one and g.covers(one) for g in held)]
    return Person(subject=subject, name=name, grants=strongest)
