import pytest

from support.pool_region import PoolRegion


@pytest.fixture
def region(database, monkeypatch, tmp_path):
    return PoolRegion(database, monkeypatch, tmp_path)
