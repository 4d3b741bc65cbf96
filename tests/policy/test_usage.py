import pytest

from broker.model.pilots import Ending, Outcome, Place
from broker.model.records import Pilot, Terms
from broker.model.work import Work
from broker.policy.usage import Usage, total, usage_of

NOW = 1000
DONE = Ending(Outcome.COMPLETED, ended=200)
FINAL = Work(90, True, 4, 1, busy=200, lost=40, startup=20, waiting=60, draining=40, cpus=4)
PARTIAL = FINAL._replace(final=False)
WHOLE_NODE = Terms(cpus=1, whole_node=True)


def used(work, ending=DONE, started=100, terms=None):
    place, terms = Place("b", "e", "s", "c"), terms or Terms(cpus=4)
    return usage_of(Pilot(1, place, "", terms, 50, since=300, started=started, ending=ending, work=work), NOW)


@pytest.mark.parametrize(
    ("usage", "seconds"),
    [
        pytest.param(used(FINAL), (200, 40, 60, 60, 40, 0), id="time around a final report"),
        pytest.param(used(PARTIAL), (200, 20, 60, 40, 40, 40), id="killed"),
        pytest.param(used(PARTIAL, None), (200, 20, 60, 40, 40, 3240), id="still running"),
        pytest.param(used(None), (0, 0, 0, 0, 0, 400), id="no report"),
        pytest.param(used(FINAL, terms=WHOLE_NODE), (200, 40, 60, 60, 40, 0), id="whole node"),
        pytest.param(used(FINAL, terms=Terms(cpus=8)), (200, 40, 60, 60, 40, 400), id="a smaller slot"),
        pytest.param(used(FINAL, terms=Terms(cpus=2)), (100, 20, 30, 30, 20, 0), id="a larger slot"),
        pytest.param(used(FINAL, Ending(Outcome.UNKNOWN)), (200, 20, 60, 40, 40, 0), id="no record"),
        pytest.param(used(FINAL, started=None), (200, 20, 60, 40, 40, 0), id="no start time"),
    ],
)
def test_allocated_time_is_busy_or_wasted_or_unmeasured(usage, seconds):
    assert tuple(usage.core_seconds.values()) == seconds


@pytest.mark.parametrize("forged", [{"busy": 1e11}, {"age": 1e9, "busy": 4e9}, {"cpus": 10**9, "busy": 9e10}])
def test_a_forged_report_gets_no_more_time_than_was_allocated(forged):
    work = FINAL._replace(**forged)
    assert (
        used(work).allocated == used(work, terms=WHOLE_NODE._replace(cpus=4)).allocated == pytest.approx(400)
    )
    assert used(work, Ending(Outcome.UNKNOWN)).allocated <= 4 * (300 - 100) + 1e-6


def test_what_is_not_known_is_not_zero():
    idle = FINAL._replace(jobs=0, failed=0)
    assert [used(work).empty for work in (idle, idle._replace(final=False), FINAL, None)] == [1, 0, 0, 0]
    assert used(None, Ending(Outcome.REMOVED), started=None) == used(None, None, started=None) == Usage()
    known = {name: value for name, value in used(None).figures().items() if value is not None}
    assert known == {"unmeasured_pilots": 1, "unmeasured_core_hours": 0.111}
    assert total([used(None), used(FINAL)]).efficiency == used(FINAL).efficiency == 0.5
    assert total([]).efficiency is None
