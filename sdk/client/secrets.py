"""Secrets. The entitlement defaults to the token's own, or else to `default`."""

from collections.abc import Iterator, Mapping

from ...schemas.views.common import Deleted
from ...schemas.views.secrets import Rekeyed, SecretSet, SecretsSet, SecretView
from .transport import Resource, segment


class Secrets(Resource):
    def list(self, *, entitlement: str | None = None) -> Iterator[SecretView]:
        """Without an entitlement, lists all the secrets that the token may see."""
        return self._api.pages(SecretView, "/secrets", entitlement=entitlement)

    def set(self, name: str, value: str, *, entitlement: str | None = None) -> SecretSet:
        path = f"/secrets/{segment(name)}"
        return self._api.call(SecretSet, "PUT", path, {"value": value}, entitlement=entitlement)

    def set_many(self, values: Mapping[str, str], *, entitlement: str | None = None) -> SecretsSet:
        """Sets all of them or none, with one rollout for each job."""
        body = {"values": dict(values)}
        return self._api.call(SecretsSet, "POST", "/secrets", body, entitlement=entitlement)

    def delete(self, name: str, *, entitlement: str | None = None) -> Deleted:
        path = f"/secrets/{segment(name)}"
        return self._api.call(Deleted, "DELETE", path, entitlement=entitlement)

    def rekey(self) -> Rekeyed:
        """Encrypts every stored value with the servers' new key. Safe to interrupt and repeat."""
        encrypted = 0
        while True:
            step = self._api.post(Rekeyed, "/secrets/rekey")
            encrypted += step.encrypted
            if not step.more:
                return step.model_copy(update={"encrypted": encrypted})
