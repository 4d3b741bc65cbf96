"""The contract of every back end, on stand-ins for PBS's commands."""

import pytest

from tests.backends.contract import Contract
from tests.backends.pbs.conftest import site_with


class TestStandIns(Contract):
    @pytest.fixture
    def site(self, pbs):
        return site_with()
