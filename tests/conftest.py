import gc
import os
import secrets
import shutil
import tempfile
from contextlib import nullcontext
from pathlib import Path

import pytest
import structlog

from broker.cli import GC_THRESHOLDS
from tests.daemon import Daemon
from tests.grid import WORKER, WORKERS, Grid, is_up, own_copy
from tests.payloads.glideins import User
from tests.postgres import Postgres
from tests.sshd import Sshd

gc.set_threshold(*GC_THRESHOLDS)  # As in the daemon.
pytest.register_assert_rewrite("tests.backends.contract")

GRID_IS_DOWN = "the grid tests were skipped; to run them, as root: testbed/grid up && make test"
# Slow too, beside the tests that use `daemons` or Kubernetes: those with one of these in their id.
SLOW = (
    "tests/advice/",
    "tests/backends/lsf/",
    "tests/backends/pbs/test_c",
    "tests/bench/",
    "tests/demand/test_pool_over_time.py",
    "tests/engine/test_simulate.py",
    "tests/packaging/",
    "test_the_installed_broker_writes_its_service",
    "test_histories_keep_the_promises",
    "test_the_plan_in_force_is_the_full_plan",
    "test_plans_are_as_recorded",
    "test_a_pilot_whose_end_is_unknown_keeps_its_reservation",
    "test_pilots_idle_for_two_days_still_count",
    "test_the_osg_factory_has_the_gatekeepers",
    "test_the_table_stays_bounded",
)


def pytest_addoption(parser):
    parser.addoption("--require-grid", action="store_true", help="fail tests that lack the grid or a program")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "grid" in item.fixturenames:
            item.add_marker("grid")
        if {"daemons", "control_plane"} & set(item.fixturenames) or any(part in item.nodeid for part in SLOW):
            item.add_marker("slow")
    if WORKERS > 1:
        _order_for_workers(items)
    on_grid = [item for item in items if item.get_closest_marker("grid")]
    if on_grid and not is_up():
        for item in on_grid:
            item.add_marker(pytest.mark.skip(GRID_IS_DOWN))


def _order_for_workers(items):
    """Grid tests mostly wait and other slow tests compute, so they are mixed to keep the cores busy.

    The quick ones come last, so that no worker is left alone with a long one at the end.
    """
    slow_first = sorted(items, key=lambda item: not item.get_closest_marker("slow"))
    on_grid = [item for item in slow_first if item.get_closest_marker("grid")]
    slow = [item for item in items if item.get_closest_marker("slow") and not item.get_closest_marker("grid")]
    place = {item: index / len(kind) for kind in (on_grid, slow) for index, item in enumerate(kind)}
    items.sort(key=lambda item: place.get(item, 1))


def pytest_collection_finish():
    gc.freeze()  # Otherwise each full collection walks every imported module.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and GRID_IS_DOWN in str(report.longrepr) and item.config.getoption("--require-grid"):
        report.outcome, report.longrepr = "failed", f"a grid test may not be skipped: {report.longrepr}"
    return report


def pytest_terminal_summary(terminalreporter):
    if any(GRID_IS_DOWN in str(report.longrepr) for report in terminalreporter.stats.get("skipped", ())):
        terminalreporter.write_line(GRID_IS_DOWN.capitalize(), yellow=True)


@pytest.fixture(autouse=True)
def _own_logging():
    """A command that runs in this process may silence the log, which later tests read."""
    yield
    structlog.reset_defaults()


@pytest.fixture(scope="session")
def program(pytestconfig):
    """The path of a program. A test that lacks it is skipped, or with --require-grid fails."""

    def find(name, path=None):
        if found := shutil.which(name, path=path):
            return Path(found)
        give_up = pytest.fail if pytestconfig.getoption("--require-grid") else pytest.skip
        return give_up(f"needs {name}")

    return find


@pytest.fixture(scope="session")
def postgres(program):
    folders = [os.environ["PATH"], *map(str, Path("/usr/lib/postgresql").glob("*/bin"))]
    programs = program("pg_ctl", os.pathsep.join(folders)).parent
    with tempfile.TemporaryDirectory(prefix="pilot-broker-test-", dir="/tmp") as folder:
        server = Postgres(programs, Path(folder))
        server.start()
        yield server
        server.stop()


@pytest.fixture
def broker_name():
    """Unique, so that no test sees another's pilots. Add a suffix for a second broker."""
    return f"t{secrets.token_hex(5)}"


@pytest.fixture
def scratch():
    """A folder that the grid's jobs can see and write to."""
    folder = Path(tempfile.mkdtemp(prefix="pilot-broker-test-", dir="/tmp"))
    folder.chmod(0o777)
    yield folder
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(scope="session")
def testbed():
    """Tests freeze daemons and switch rules on, so each of xdist's workers has a grid of its own."""
    with own_copy(WORKER + 1) if WORKERS > 1 else nullcontext():
        yield Grid()


@pytest.fixture
def grid(testbed, scratch, broker_name, monkeypatch):
    """Points HTCondor's and Slurm's clients at the grid, and removes the test's jobs and rules afterwards."""
    os.chown(scratch, testbed.account.pw_uid, testbed.account.pw_gid)
    for key, value in testbed.environment.items():
        monkeypatch.setenv(key, value)
    yield testbed
    testbed.tool("rule", "off")
    testbed.remove_jobs(broker_name)


@pytest.fixture
def as_pilot(grid, scratch, monkeypatch):
    """Runs the test as the account that owns the grid's jobs, as a broker would run."""
    for key, value in {"USER": "pilot", "LOGNAME": "pilot", "HOME": grid.folder / "home"}.items():
        monkeypatch.setenv(key, str(value))
    with grid.as_pilot():
        yield


@pytest.fixture
def sshd(grid, scratch):
    """A login node of the grid. `sshd.ssh` is the back end's setting."""
    server = Sshd(scratch / "sshd", grid.account, grid.environment["PATH"])
    server.start()
    yield server
    server.stop()


@pytest.fixture
def daemons(request, scratch, broker_name):
    """Makes a Daemon from a configuration: a dictionary or TOML. With `grid`, it runs as the account."""
    on_grid = "grid" in request.fixturenames
    if on_grid:
        request.getfixturevalue("grid")  # So that its jobs are removed only after the daemons have died.
    made = []

    def make(config, name=broker_name, **options):
        made.append(Daemon(scratch, name, config, on_grid=on_grid, **options))
        return made[-1]

    yield make
    for daemon in made:
        daemon.kill()
        daemon.end_local_pilots()
        print(daemon.log[-8000:])


@pytest.fixture
def user(grid, scratch, broker_name):
    user = User(grid, scratch, broker_name)
    yield user
    user.remove_jobs()
