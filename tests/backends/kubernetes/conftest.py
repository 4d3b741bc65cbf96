import os
import secrets

import pytest

from tests.backends.kubernetes.namespace import Cluster
from tests.kubernetes import PROGRAMS, SEARCHED, ControlPlane


@pytest.fixture(scope="session")
def control_plane(program, pytestconfig):
    """One for the whole run: xdist's workers share it, and it ends with their parent."""
    for name in (*PROGRAMS, "openssl"):
        program(name, SEARCHED)
    if os.getuid():
        (pytest.fail if pytestconfig.getoption("--require-grid") else pytest.skip)("needs root")
    if worker := getattr(pytestconfig, "workerinput", None):
        return ControlPlane(worker["testrunuid"], os.getppid())
    return ControlPlane(secrets.token_hex(8), os.getpid())


@pytest.fixture
def cluster(request, control_plane, scratch):
    """A fresh namespace."""
    made = Cluster(control_plane, f"n{secrets.token_hex(5)}", scratch / "kubeconfig")
    if "grid" in request.fixturenames:
        account = request.getfixturevalue("grid").account
        os.chown(made.kubeconfig, account.pw_uid, account.pw_gid)
    yield made
    made.clear()


@pytest.fixture
def freezable(cluster):
    """The same `cluster`, whose `frozen` now works."""
    with cluster.own_server():
        yield cluster
