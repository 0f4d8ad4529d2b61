import pytest

from tests.headroom.gpu import Gpu


@pytest.fixture
def gpu(monkeypatch):
    return Gpu(total_mib=1000).install(monkeypatch)
