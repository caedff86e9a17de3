"""`/metrics`, in Prometheus's text format."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Annotated

from fastapi import Header, Query, Response
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from .. import __version__
from ..schemas.errors import Unavailable
from ..store.views import vitals
from ..store.views.vitals import Figure
from .context import Services
from .task_usage import task_figures

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
# /metrics needs no token, so the figures from PostgreSQL are cached for this many seconds.
_FRESH = 1.0


class _Figures(Collector):
    def __init__(self, figures: Iterable[Figure]) -> None:
        self._figures = figures

    def collect(self) -> Iterator[Metric]:
        for figure in self._figures:
            kind = CounterMetricFamily if figure.name.endswith("_total") else GaugeMetricFamily
            family = kind(f"opentwine_{figure.name}", figure.meaning, labels=figure.labels)
            for *labels, number in figure.rows:
                family.add_metric([*map(str, labels)], float(str(number)))
            yield family


class Monitor:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._reading = asyncio.Lock()
        self._region: list[Figure] = []
        self._stale_at = 0.0
        # By status.
        self.responses: Counter[int] = Counter()

    async def metrics(
        self,
        authorization: Annotated[str, Header()] = "",
        jobs: Annotated[str, Query(pattern="^[a-z0-9-]*$")] = "",
    ) -> Response:
        figures = [*await self._of_region()]
        figures += self._of_server(database_up=bool(figures))
        if authorization and self._region:
            caller = await self._services.authenticate(authorization.partition(" ")[2])
            figures += await self._services.run(vitals.of_teams, caller)
            figures += await task_figures(self._services, caller, jobs)
        registry = CollectorRegistry()
        registry.register(_Figures(figures))
        ProcessCollector(registry=registry)
        return Response(generate_latest(registry), media_type=_CONTENT_TYPE)

    async def _of_region(self) -> list[Figure]:
        async with self._reading:
            if time.monotonic() > self._stale_at:
                try:
                    self._region = await self._services.run(vitals.of_region)
                except Unavailable:
                    self._region = []
                self._stale_at = time.monotonic() + _FRESH
        return self._region

    def _of_server(self, database_up: bool) -> list[Figure]:
        build = (__version__, self._services.settings.region, 1)
        responses: list[tuple[object, ...]] = [*sorted(self.responses.items())]
        return [
            Figure("server_info", "This server.", [build], ("version", "region")),
            Figure("database_up", "1 if this server reaches PostgreSQL.", [(int(database_up),)]),
            Figure("http_responses_total", "This server's responses.", responses, ("status",)),
        ]
