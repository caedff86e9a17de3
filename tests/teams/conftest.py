"""Fixtures for a region with the entitlements `production` and `staging`."""

import pytest

from support.pool_region import PoolRegion
from support.split_region import SplitRegion, three_databases


class _OneDatabase(PoolRegion):
    def exchange(self):
        """There is no other database to keep in step."""


def _with_teams(region):
    region.add_hosts(4)
    region.entitle("production")
    region.entitle("staging")
    return region


@pytest.fixture
def one_database(database, monkeypatch, tmp_path):
    return _with_teams(_OneDatabase(database, monkeypatch, tmp_path))


@pytest.fixture
def separate_databases(new_database, monkeypatch, tmp_path):
    with three_databases(new_database) as database:
        yield _with_teams(SplitRegion(database, monkeypatch, tmp_path))


@pytest.fixture(params=["one_database", pytest.param("separate_databases", marks=pytest.mark.slow)])
def region(request):
    return request.getfixturevalue(request.param)
