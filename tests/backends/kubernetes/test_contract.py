"""The contract of every back end, on a real API server and scheduler."""

import pytest

from tests.backends.contract import Contract
from tests.backends.kubernetes.sites import site_of


class TestNamespace(Contract):
    @pytest.fixture
    def site(self, cluster):
        return site_of(cluster)
