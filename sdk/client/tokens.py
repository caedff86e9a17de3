"""Tokens."""

from collections.abc import Iterator

from ...schemas.errors import BadInput
from ...schemas.views.tokens import NewToken, TokenView
from .transport import Resource, segment


class Tokens(Resource):
    def whoami(self) -> TokenView:
        return self._api.get(TokenView, "/whoami")

    def list(self, *, role: str | None = None, ended: bool = False) -> Iterator[TokenView]:
        return self._api.pages(TokenView, "/tokens", role=role, ended=ended)

    def create(
        self,
        role: str,
        *,
        name: str | None = None,
        entitlement: str | None = None,
        host: str | None = None,
        expires_in: float | str | None = None,
    ) -> NewToken:
        """`expires_in` is seconds, or a duration such as `30d`."""
        scope = {"entitlement": entitlement, "host": host}
        body = {"role": role, "name": name, "expires_in": expires_in, **scope}
        return self._api.post(NewToken, "/tokens", body)

    def revoke(self, token_id: str) -> TokenView:
        """Takes the token's id, or the token itself, of which only the id is sent."""
        if token_id.startswith("twt_"):
            token_id = token_id.split("_")[1]
        if not token_id.isalnum():
            raise BadInput("that is not a token's id: `tw token list` shows them")
        return self._api.call(TokenView, "DELETE", f"/tokens/{segment(token_id)}")
