import pytest

from support.bare_region import BareRegion


@pytest.fixture
def region(database, monkeypatch):
    return BareRegion(database, monkeypatch)
