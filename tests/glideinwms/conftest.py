import pytest

from tests.glideinwms.factory import PARKED, imported, reconfig


@pytest.fixture
def successor(grid, daemons, scratch):
    """Makes a daemon, not yet started, from a factory's XML. It names foreign hosts, so all is parked."""

    def make(*arguments):
        imported(scratch, reconfig(scratch), *arguments, "--schedd", PARKED)
        daemon = daemons((scratch / "broker.toml").read_text())
        daemon.config["broker"]["interval"] = "300ms"
        daemon.config["defaults"] = {"excess_grace": "0s"}
        return daemon

    return make
