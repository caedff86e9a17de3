"""Capacity, rebalancing and power."""

from collections.abc import Iterator, Mapping
from typing import Any

from ...schemas.views.capacity import Capacity, WhatIf
from ...schemas.views.rebalancing import Level, PowerLimitView, PowerPushed, Rebalanced
from .transport import Resource


class Fleet(Resource):
    def capacity(self, entitlement: str | None = None) -> Capacity:
        return self._api.get(Capacity, "/capacity", entitlement=entitlement)

    def what_if(self, entitlement: str | None = None, **host_type: Any) -> WhatIf:
        """Takes the fields of `HostType`, such as `cores=36, memory="256Gi"`."""
        given = {name: value for name, value in host_type.items() if value is not None}
        return self._api.post(WhatIf, "/capacity/what-if", given, entitlement=entitlement)

    def rebalance(self, *, dry_run: bool = False) -> Rebalanced:
        return self._api.post(Rebalanced, "/rebalance", {"dry_run": dry_run})

    def power_limits(self) -> Iterator[PowerLimitView]:
        return self._api.pages(PowerLimitView, "/power/limits")

    def limit_power(
        self, level: Level, name: str, watts: float | None, datacenter: str = ""
    ) -> list[PowerLimitView]:
        """Sets a limit, or removes it if `watts` is None. Returns all limits."""
        body = {"level": level, "name": name, "watts": watts, "datacenter": datacenter}
        limits, _ = self._api.json("POST", "/power/limits", body, {})
        return [PowerLimitView.model_validate(limit) for limit in limits]

    def push_power(self, watts: Mapping[str, float]) -> PowerPushed:
        """Reports the power that each of these hosts draws now."""
        return self._api.post(PowerPushed, "/power/readings", {"watts": dict(watts)})
