"""Shards."""

from collections.abc import Iterator

from ...schemas.messages.shards import MoveView, ShardView
from .transport import Resource, segment


class Shards(Resource):
    def list(self) -> Iterator[ShardView]:
        return self._api.pages(ShardView, "/shards")

    def move(self, entitlement: str, shard: str) -> MoveView:
        """Returns once the move is recorded. It has finished when `latest_move` has `ended_at`."""
        path = f"/entitlements/{segment(entitlement)}/move"
        return self._api.post(MoveView, path, {"shard": segment(shard)})

    def latest_move(self, entitlement: str) -> MoveView:
        return self._api.get(MoveView, f"/entitlements/{segment(entitlement)}/move")
