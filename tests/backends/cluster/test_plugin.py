"""The public base is enough for a back end that keeps the contract."""

import re
from pathlib import Path

import pytest

from broker.backends import ClusterSettings
from tests.backends.cluster import plugin
from tests.backends.cluster.plugin import SmallBackend, SmallOptions
from tests.backends.contract import Contract, Site
from tests.backends.lsf.conftest import StandIns


def test_the_plugin_uses_only_public_names():
    source = Path(plugin.__file__).read_text()
    assert set(re.findall(r"^(?:from|import) (broker\S*)", source, re.MULTILINE)) == {
        "broker",
        "broker.backends",
    }
    assert set(re.findall(r"self\.(_\w+)", source)) <= vars(SmallBackend).keys()


class TestPlugin(Contract):
    @pytest.fixture
    def site(self, scratch, monkeypatch):
        monkeypatch.setenv("PATH", str(StandIns(scratch / "lsf").bin), prepend=":")
        parked = SmallOptions(arguments=("-q", "parked"))
        return Site(SmallBackend, ClusterSettings(type="small"), SmallOptions(), parked)
