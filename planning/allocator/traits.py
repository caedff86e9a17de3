"""What hosts have in common, stored once: their kinds, places and owners."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .model import Host
from .tables import Codes, Ints, Mask, grown

# A label with more values than this, such as a serial number, would give every host its own kind.
_COMMON_VALUES = 64
_REMEMBERED_TESTS = 256


class Kind(NamedTuple):
    labels: frozenset[tuple[str, str]]
    drivers: frozenset[str]
    gpu_model: str
    gpus: int
    features: frozenset[str]


class Kinds:
    """Hosts' labels, drivers, features and GPU models. Rare label values are kept by row."""

    def __init__(self) -> None:
        self.codes: Codes[Kind] = Codes()
        self._values: defaultdict[str, Codes[str]] = defaultdict(Codes)
        self._rare: dict[str, Ints] = {}
        self._tested: dict[Hashable, Mask] = {}

    def encode(self, hosts: Sequence[Host], rows: Ints) -> list[int]:
        """The hosts' kinds. Their rare labels are stored under their rows."""
        known = len(self.codes)
        distinct: Codes[Hashable] = Codes()
        alike = distinct.encode(
            [
                (
                    tuple(h.labels.items()),
                    tuple(h.drivers),
                    h.gpu_model,
                    len(h.gpus_used),
                    *h.features,
                )
                for h in hosts
            ]
        )
        examples = dict(zip(alike, hosts, strict=True)).values()
        kinds = [self._kind(host) for host in examples]
        for key, column in self._rare.items():
            column = self._rare[key] = grown(column, int(rows.max()) + 1)
            column[rows] = np.take([self._rare_code(key, h.labels) for h in examples], alike)
        if len(self.codes) > known:
            self._tested.clear()
        return [kinds[example] for example in alike]

    def labels(self, kind: int, row: int) -> dict[str, str]:
        rare = {
            key: self._values[key].values[column[row]]
            for key, column in self._rare.items()
            if row < len(column) and column[row]
        }
        return dict(sorted(self.codes.values[kind].labels)) | rare

    def rows_with_rare(self, key: str, value: str) -> Ints | None:
        """The rows that have (or last had) a rare label. None if the label is part of a kind."""
        code = self._values[key].find(value) if key in self._rare else 0
        return np.flatnonzero(self._rare[key] == code) if code >= _COMMON_VALUES else None

    def with_label(self, key: str, value: str) -> Mask:
        return self._where(("label", key, value), lambda kind: (key, value) in kind.labels)

    def with_driver(self, driver: str) -> Mask:
        return self._where(("driver", driver), lambda kind: driver in kind.drivers)

    def with_feature(self, feature: str) -> Mask:
        return self._where(("feature", feature), lambda kind: feature in kind.features)

    def with_gpus(self, models: Sequence[str] = ()) -> Mask:
        return self._where(
            ("gpus", *models),
            lambda kind: kind.gpus > 0 and (not models or kind.gpu_model in models),
        )

    def _where(self, name: Hashable, test: Callable[[Kind], bool]) -> Mask:
        if name not in self._tested:
            if len(self._tested) > _REMEMBERED_TESTS:
                self._tested.clear()
            self._tested[name] = np.array([test(kind) for kind in self.codes.values], bool)
        return self._tested[name]

    def _kind(self, host: Host) -> int:
        common = []
        for key, value in host.labels.items():
            if self._values[key].code(value) < _COMMON_VALUES:
                common.append((key, value))
            elif key not in self._rare:
                self._rare[key] = np.zeros(0, np.int32)
        drivers, features = frozenset(host.drivers), frozenset(host.features)
        return self.codes.code(
            Kind(frozenset(common), drivers, host.gpu_model, len(host.gpus_used), features)
        )

    def _rare_code(self, key: str, labels: Mapping[str, str]) -> int:
        code = self._values[key].find(labels[key]) if key in labels else 0
        return code if code >= _COMMON_VALUES else 0


class Places:
    """Data centers, power domains and racks. A name is unique only within its parent."""

    def __init__(self) -> None:
        self.datacenters: Codes[str] = Codes()
        self.domains: Codes[tuple[str, str]] = Codes()
        self.racks: Codes[tuple[int, str]] = Codes()
        # Both by power domain.
        self.datacenter: Ints = np.zeros(0, np.int64)
        self.rack_count: Ints = np.zeros(0, np.int64)

    def encode(self, hosts: Sequence[Host]) -> tuple[list[int], list[int]]:
        known_domains, known_racks = len(self.domains), len(self.racks)
        domains = self.domains.encode([(h.datacenter, h.power_domain) for h in hosts])
        racks = self.racks.encode(zip(domains, [h.rack for h in hosts], strict=True))
        if added := self.domains.values[known_domains:]:
            datacenters = self.datacenters.encode(datacenter for datacenter, _ in added)
            self.datacenter = np.append(self.datacenter, datacenters)
            self.rack_count = np.pad(self.rack_count, (0, len(added)))
        for domain, count in Counter(d for d, _ in self.racks.values[known_racks:]).items():
            self.rack_count[domain] += count
        return domains, racks

    def domains_in(self, datacenter: str) -> Mask:
        matches: Mask = self.datacenter == self.datacenters.find(datacenter)
        return matches

    def domains_named(self, name: str) -> Mask:
        return np.array([domain == name for _, domain in self.domains.values], bool)

    def racks_named(self, name: str) -> list[int]:
        codes = (self.racks.find((domain, name)) for domain in range(len(self.domains)))
        return [code for code in codes if code >= 0]


class Owners:
    """Pairs of user and lender."""

    FREE = 0

    def __init__(self) -> None:
        self.codes: Codes[tuple[str | None, str | None]] = Codes((None, None))
        self.of_user: dict[str, list[int]] = {}
        self.of_lender: dict[str, int] = {}

    def encode(self, pairs: Sequence[tuple[str | None, str | None]]) -> list[int]:
        known = len(self.codes)
        codes = self.codes.encode(pairs)
        for code, (user, lender) in enumerate(self.codes.values[known:], known):
            if user is not None:
                self.of_user.setdefault(user, []).append(code)
            elif lender is not None:
                self.of_lender[lender] = code
        return codes
