from contextlib import closing

import pytest

from tests.downtimes.feed import Server


@pytest.fixture
def server():
    with closing(Server()) as server:
        yield server
