from contextlib import closing

import pytest

from broker.store.store import Store


@pytest.fixture
def path(tmp_path):
    return tmp_path / "odd ?#% name.db"


@pytest.fixture(params=["sqlite", "postgresql"])
def location(request, path):
    return path if request.param == "sqlite" else request.getfixturevalue("postgres").new_database()


@pytest.fixture
def store(location):
    with closing(Store.open(location)) as store:
        yield store
