import fcntl
import shutil

import pytest

from tests.grid import ROOT, WORKERS
from tests.packaging.machine import Machine, run


@pytest.fixture(scope="session")
def dist(tmp_path_factory, program):
    """What `make packages` wrote. Of xdist's workers, the first to ask builds it for all."""
    for name in ("dpkg-deb", "micromamba", "objdump", "rpmbuild"):
        program(name)
    own = tmp_path_factory.getbasetemp()
    folder = (own.parent if WORKERS > 1 else own) / "dist"
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not list(folder.glob("*.deb")):
            run("make", "-C", ROOT, "--old-file=.venv/has-builders", "packages", f"DIST={folder}")
    return folder


@pytest.fixture
def machine(grid, tmp_path):
    machine = Machine(tmp_path / "machine", grid)
    yield machine
    machine.close()
    shutil.rmtree(tmp_path)
