"""The constraints that workers write, and what they read from ads, with no schedd."""

import itertools

import classad2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from broker.backends.htcondor import ads, sites
from broker.backends.htcondor.classads import among, in_clusters, quote
from broker.backends.htcondor.mirror import Mirror
from broker.model.pilots import Outcome, PilotRef, Place, State

quick = settings(derandomize=True, deadline=None, max_examples=40)
numbers = st.integers(1, 12)
AD = {"clusterid": 7, "jobstatus": ads.IDLE, "glideinbatch": "b", "qdate": 50, "enteredcurrentstatus": 90}


def holds(constraint, **attributes):
    return classad2.ExprTree(constraint).eval(classad2.ClassAd(attributes)) is True


@quick
@given(st.sets(numbers), st.sets(numbers))
def test_a_constraint_on_clusters_holds_for_the_chosen_and_not_for_the_others(chosen, others):
    assert {key for key in chosen | others if holds(in_clusters(chosen, others), ClusterId=key)} == chosen


@quick
@given(st.sets(st.tuples(numbers, st.integers(0, 2), st.sampled_from(["a", "b", ""]))))
def test_a_constraint_on_pilots_holds_for_exactly_those(chosen):
    constraint = among(PilotRef(f"{cluster}.{process}", batch, 0) for cluster, process, batch in chosen)
    jobs = [
        (cluster, process, batch) for cluster in range(14) for process in range(3) for batch in ("a", "b", "")
    ]
    assert chosen == {
        job
        for job in jobs
        if holds(constraint, ClusterId=job[0], ProcId=job[1], **({"GlideinBatch": job[2]} if job[2] else {}))
    }


@quick
@given(st.text('a"\\\n |&é'))
def test_quoted_text_stays_text(text):
    assert classad2.ExprTree(quote(text)).eval() == text


@pytest.mark.parametrize(
    ("attributes", "state", "started"),
    [
        ({"jobstatus": ads.TRANSFERRING, "jobcurrentstartdate": 60}, State.RUNNING, 60),
        ({"jobstatus": ads.RUNNING}, State.RUNNING, 90),
        ({"jobstatus": ads.SUSPENDED}, State.HELD, 90),
        ({"gridjobstatus": "SUSPENDED"}, State.HELD, 90),
        ({"jobstatus": ads.HELD, "jobcurrentstartdate": 60}, State.HELD, None),
        ({"jobstatus": ads.REMOVED}, State.LEAVING, None),
        ({"jobstatus": 9}, State.UNKNOWN, None),
    ],
)
def test_a_status_gives_the_state_and_whether_a_node_is_occupied(attributes, state, started):
    seen = ads.seen(AD | attributes, Place("", "", "", ""))
    assert (seen.state, seen.started) == (state, started)


AT_CE, AT_ARC = "condor ce pool 3.0", "arc ce.example.org Xy12"
UNSENT_BATCH = "batch slurm pool_9618_factory_7.0_50"
AT_BATCH = f"{UNSENT_BATCH} slurm/20260101/3"
GRID = {"jobuniverse": 9}
RAN = {"jobcurrentstartdate": 30}
LOST = {"lastremotestatusupdate": 0}


def there(grid_job_id, status=None):
    return {"gridjobid": grid_job_id, "gridjobstatus": status, "lastremotestatusupdate": 80}


@pytest.mark.parametrize(
    ("attributes", "truths"),
    [
        pytest.param({}, "passing", id="the site did not take it"),
        pytest.param(there(UNSENT_BATCH), "passing", id="sbatch failed"),
        pytest.param(there(AT_CE), "passing", id="its files did not reach the CE"),
        pytest.param(there(AT_CE, "HELD"), "passing", id="the CE holds it unstarted"),
        pytest.param(there(AT_CE, "HELD") | RAN, "ended", id="the CE holds it after a start"),
        pytest.param(LOST | RAN | {"gridjobstatus": "RUNNING"}, "ended", id="the CE removed it as it ran"),
        pytest.param(LOST, "ended", id="the CE removed it before any poll"),
        pytest.param(there(UNSENT_BATCH, "REMOVED"), "ended", id="the batch system removed it"),
        pytest.param(LOST | {"gridjobstatus": "KILLED"}, "ended", id="ARC killed it"),
        pytest.param(there(AT_ARC, "FINISHED"), "ended", id="its output did not come back"),
        pytest.param(there(AT_CE, "RUNNING") | RAN, "passing at_site", id="it runs without a credential"),
        pytest.param(there(AT_ARC, "QUEUING"), "passing at_site", id="it waits without a credential"),
        pytest.param(there(AT_BATCH), "passing at_site", id="the batch system never answered"),
        pytest.param(LOST | {"holdreasoncode": 1}, "", id="held by hand as it waited"),
        pytest.param({"holdreasoncode": None}, "", id="held by a job transform"),
        pytest.param(RAN | {"jobuniverse": 5, "holdreasoncode": 13}, "passing", id="a vanilla job"),
    ],
)
def test_a_held_pilot_has_ended_or_may_run_or_may_be_cured(attributes, truths):
    seen = ads.seen(AD | GRID | {"jobstatus": ads.HELD, "holdreasoncode": 0} | attributes, Place(*"abcd"))
    assert [name for name in ("passing", "at_site", "ended") if getattr(seen, name)] == truths.split()


def test_the_schedd_is_given_the_same_tests_as_a_listing_applies():
    choices = {
        "jobstatus": [ads.IDLE, ads.HELD],
        "jobuniverse": [5, 9],
        "gridjobid": [None, AT_CE, AT_ARC, UNSENT_BATCH, AT_BATCH],
        "gridjobstatus": [None, "RUNNING", "HELD", "REMOVED", "FINISHED"],
        "holdreasoncode": [None, 0, 1],
        "lastremotestatusupdate": [None, 0, 80],
        "jobcurrentstartdate": [None, 30],
    }
    at_site, ended = map(classad2.ExprTree, (ads.AT_SITE, f"JobStatus == {ads.HELD} && {sites.HAS_ENDED}"))
    for values in itertools.product(*choices.values()):
        ad = AD | {name: value for name, value in zip(choices, values, strict=True) if value is not None}
        seen, job = ads.seen(ad, Place(*"abcd")), classad2.ClassAd(ad)
        assert (at_site.eval(job), ended.eval(job)) == (seen.at_site, seen.ended), ad


@pytest.mark.parametrize(
    ("attributes", "reason"),
    [
        ({}, ""),
        (GRID, "not sent to the site"),
        (GRID | there(UNSENT_BATCH), "not sent to the site"),
        (GRID | there(AT_BATCH), ""),
        (GRID | {"gridresourceunavailabletime": 80}, "HTCondor cannot reach the site"),
    ],
)
def test_an_idle_grid_pilot_says_whether_it_was_sent(attributes, reason):
    assert ads.seen(AD | attributes, Place(*"abcd")).reason == reason


HELD_THEN_REMOVED = {"jobstatus": ads.REMOVED, "lastjobstatus": ads.HELD}
AFTER_HOLD = HELD_THEN_REMOVED | GRID | {"lastholdreasoncode": 0, "lastholdreason": "gone"}


@pytest.mark.parametrize(
    ("attributes", "outcome"),
    [
        ({}, Outcome.UNKNOWN),
        ({"exitcode": 1, "jobcurrentstartdate": 30, "batchruntime": 60}, Outcome.TIMED_OUT),
        ({"exitcode": 1, "jobcurrentstartdate": 31, "batchruntime": 60}, Outcome.FAILED),
        (
            HELD_THEN_REMOVED | {"holdreasoncode": 34, "holdreason": "over memory limit"},
            Outcome.OUT_OF_MEMORY,
        ),
        (HELD_THEN_REMOVED | {"holdreasoncode": 34, "holdreason": "over disk limit"}, Outcome.REMOVED),
        (AFTER_HOLD, Outcome.REMOVED),
        (AFTER_HOLD | LOST, Outcome.FAILED),
        (AFTER_HOLD | LOST | RAN | {"maxwalltime": 2}, Outcome.PREEMPTED),
        (AFTER_HOLD | LOST | RAN | {"maxwalltime": 1}, Outcome.TIMED_OUT),
        (AFTER_HOLD | LOST | RAN | {"gridjobstatus": "FAILED"}, Outcome.FAILED),
        (AFTER_HOLD | LOST | RAN | {"arcresources": "<WallTime>60</WallTime>"}, Outcome.TIMED_OUT),
        (AFTER_HOLD | RAN | there(AT_CE, "COMPLETED") | {"exitcode": 0}, Outcome.COMPLETED),
        (AFTER_HOLD | RAN | there(AT_CE, "RUNNING"), Outcome.REMOVED),
    ],
)
def test_a_record_gives_the_outcome(attributes, outcome):
    assert ads.ending(AD | {"jobstatus": ads.COMPLETED} | attributes).outcome is outcome


def test_an_old_record_under_a_reused_id_does_not_end_the_new_pilot():
    mirror = Mirror("factory")
    mirror.put(AD, [0, 1])
    for old in ({"qdate": 10}, {"glideinbatch": "a"}):
        mirror.depart(AD | {"procid": 0} | old)
    mirror.depart(AD | {"procid": 1})
    changes = mirror.take_changes(everything=False)
    assert {bool(seen): ids for seen, ids in changes} == {True: ["7.0"], False: ["7.1"]}


def test_a_cluster_is_watched_until_its_site_has_taken_every_idle_pilot():
    mirror = Mirror("factory")
    mirror.put(AD, [0, 1])
    for process in (0, 1):
        assert mirror.awaiting_site() == {7}
        mirror.put(AD | {"gridjobid": f"condor ce pool 3.{process}"}, [process])
    assert mirror.awaiting_site() == set()


def test_a_held_pilot_is_watched_while_its_site_may_run_it_and_its_end_is_the_time_of_the_hold():
    mirror, held = Mirror("factory"), AD | GRID | RAN | {"jobstatus": ads.HELD}
    mirror.put(held | there(AT_CE, "RUNNING"), [0])
    assert mirror.awaiting_site() == {7}
    mirror.put(held | there(AT_CE, "HELD"), [0])
    assert mirror.awaiting_site() == set()
    mirror.put(held | {"jobstatus": ads.REMOVED, "enteredcurrentstatus": 500}, [0])
    mirror.replace([7], [])
    assert mirror.stopped_and_gone == {"7.0": 90}


@pytest.mark.parametrize(
    ("user", "system", "used"), [(90.0, 1.5, 91.5), (0.0, 0.0, None), (7, "/Expr(x)/", 7)]
)
def test_cpu_time_is_user_and_system_time_unless_none_was_reported(user, system, used):
    ad = AD | {"jobstatus": ads.COMPLETED, "exitcode": 0, "remoteusercpu": user, "remotesyscpu": system}
    assert ads.ending(ad).cpu_time == used
