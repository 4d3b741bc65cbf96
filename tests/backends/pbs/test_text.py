"""PBS's arguments, JSON and limits, with no command run."""

from pathlib import Path

import pytest

from broker.backends import Batch, ClusterSettings, SiteLimit
from broker.backends.pbs import PbsBackend, PbsOptions, marks, qstat
from broker.backends.pbs.limits import Server
from broker.config.tables import PilotSettings
from tests.backends.contract import PLACE

BACKEND = PbsBackend("site", ClusterSettings(type="pbs"), "b", Path("/state"))
SHAPE = {"cpus": 4, "memory": "8GB", "walltime": "25h"}


def batch(options=None, count=1, place=PLACE, **pilot):
    return Batch("0" * 16, place, count, Path("/p"), PilotSettings(**pilot), PbsOptions(**options or {}))


@pytest.mark.parametrize(
    ("sent", "expected"),
    [
        (batch(), "-r n -l select=1:ncpus=1"),
        (
            batch(count=2, gpus=2, **SHAPE),
            "-J 1-2 -r y -l select=1:ncpus=4:mem=8192mb:ngpus=2 -l walltime=25:00:00",
        ),
        (batch(whole_node=True), "-r n -l select=1 -l place=exclhost"),
        (batch({"resources": {"select": "2:ncpus=8"}}, request=False, **SHAPE), "-r n -l select=2:ncpus=8"),
        (
            batch({"resources": {"min_walltime": "1:00:00"}}, count=2, walltime="90m"),
            "-r n -l select=1:ncpus=1 -l max_walltime=01:30:00 -l min_walltime=1:00:00",
        ),
        (
            batch({"queue": "q", "account": "a", "project": "p", "arguments": ("-W", "group_list=g")}),
            "-r n -q q -A a -P p -l select=1:ncpus=1 -W group_list=g",
        ),
        (
            batch({"chunk": {"tmp": "%Tmb", "fast": True}, "resources": {"place": "pack:excl"}}, disk="1GB"),
            "-r n -l select=1:ncpus=1:tmp=1024mb:fast=True -l place=pack:excl",
        ),
    ],
)
def test_the_shape_and_the_options_become_arguments(sent, expected):
    always = " -o localhost:/dev/null -e localhost:/dev/null -m n"
    words = " ".join(BACKEND.render(sent)["command"]).replace(always, "")
    assert words == f"qsub -f -N b..north..ce1..astro....{sent.id} {expected}"
    assert not BACKEND.problems(sent)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"queue": "workq@other"}, "another server"),
        ({"arguments": ("-V",)}, "takes only -p"),
        ({"arguments": ("-N", "mine")}, "takes only -p"),
        ({"arguments": ("-W", "umask=22,block=true")}, "from answering"),
        ({"chunk": {"mem": "1gb"}}, "comes from the pilot's shape"),
        ({"resources": {"select": "2"}}, "comes from the pilot's shape"),
        ({"resources": {"walltime": "1:00:00", "min_walltime": "1:00"}}, "comes from the pilot's shape"),
        ({"chunk": {"host": "a+9"}}, "one word"),
        ({"resources": {"site": "a,select=9"}}, "one word"),
        ({"chunk": {"tmp": "%Tmb"}}, "needs a disk"),
        ({"chunk": {"tmp": "%Z"}}, "unknown %Z"),
        ({"resources": {"min_walltime": "2h"}}, "as PBS does"),
        ({"resources": {"min_walltime": "26:00:00"}}, "more than the pilot's walltime"),
    ],
)
def test_options_that_would_mislead_pbs_or_the_broker_are_refused(options, problem):
    assert problem in "".join(BACKEND.problems(batch(options, **SHAPE)))


def test_tags_must_fit_in_a_job_name():
    def problems(length):
        return BACKEND.problems(batch(place=PLACE._replace(entry="e" * length)))

    assert not problems(195)
    assert "too long by 1" in problems(196)[0]


def test_json_with_every_known_fault_is_read():
    text = r"""Welcome {
{
    "timestamp":1798707493,
    "Jobs":{
        "7.pbs":{
            "Job_Name":nan,
            "Account_Name":007,
            "resources_used":{
                "cput":"00:00:01"
            },
            "Variable_List":{
                "A":-.5,
                "B":""quoted\"",
                "C":"a\
            b\d",
                "D":"ends in \"
            },
            "resources_used":{
                "load":inf
            },
            "comment":"one\ttab, and a comma",
            "max_queued":"[o:PBS_ALL=9]",
            "max_queued":"[u:tom=2]"
        }
    }
}
"""
    assert qstat.records(text) == {
        "7.pbs": {
            "Job_Name": "nan",
            "Account_Name": "007",
            "resources_used.cput": "00:00:01",
            "resources_used.load": "inf",
            "comment": "one\ttab, and a comma",
            "max_queued": "[o:PBS_ALL=9],[u:tom=2]",
        }
    }
    assert qstat.records(text.removesuffix("}\n")) is None


@pytest.mark.parametrize(
    ("lines", "outcome"),
    [
        ("ended 9 1 ", "failed"),
        ("ended 9 143 ", "removed"),  # The pilot got the signal before the script.
        ("stopped 8 0 \nstopped 9 0 ", "removed"),
        ("stopped 9 0 walltime 61 exceeded limit 60", "timed_out"),
        ("ended 9 0 cput 61 exceeded limit 60", "timed_out"),
        ("stopped 9 143 vmem 9kb exceeded limit 8kb", "out_of_memory"),
        ("stopped 9 143 ncpus 3.10 exceeded limit 1 (sum)", "failed"),
        ("ended", None),
    ],
)
def test_a_pilots_mark_says_whether_and_why_pbs_stopped_it(lines, outcome):
    ending = marks.ending(f"started 5 node7\n{lines}\n")
    assert (ending and (ending.outcome, ending.started, ending.ended)) == (outcome and (outcome, 5, 9))


QUEUES = {
    "short": {"resources_max.walltime": "02:00:00"},
    "long": {"resources_min.walltime": "30:00:00", "resources_max.mem": "1tb"},
    "small": {"resources_max.mem": "4194304kb"},
    "stopped": {"started": "False"},
    "inner": {"from_route_only": "True"},
    "route": {"route_destinations": "short,loop"},
    "loop": {"route_destinations": "route,small"},
    "open": {"route_destinations": "short,inner"},
    "away": {"route_destinations": "q@other"},
}


@pytest.mark.parametrize(
    ("options", "pilot", "problem"),
    [
        ({}, {}, "walltime=25:00:00 is more than resources_max.walltime, 02:00:00"),
        ({"resources": {"min_walltime": "01:00:00"}}, {"walltime": "2h"}, None),
        ({"resources": {"min_walltime": "01:00:00"}}, {}, "max_walltime=25:00:00 is more than"),
        ({"queue": "long"}, {}, "is less than resources_min.walltime"),
        ({"queue": "long"}, {"walltime": "30h", "memory": "100GB"}, None),
        ({"queue": "short"}, {"walltime": "1h", "memory": "100GB"}, "resources_max.mem, 64gb"),
        ({"queue": "small"}, {}, "mem=8192mb is more than"),
        ({"queue": "small"}, {"memory": "4GB"}, None),
        ({"queue": "nope"}, {}, "no such queue"),
        ({"queue": "stopped"}, {}, "not started"),
        ({"queue": "inner"}, {}, "only from a routing queue"),
        ({"queue": "route"}, {}, "no destination takes it; short: walltime"),
        ({"queue": "open"}, {}, None),
        ({"queue": "away"}, {}, "routes to q@other"),
    ],
)
def test_the_check_finds_what_a_queue_would_not_run(options, pilot, problem):
    server = Server({"default_queue": "short", "resources_max.mem": "64gb"}, QUEUES)
    [finding] = server.findings([batch(options, **SHAPE | pilot)], "pilot", has_history=False)
    assert problem in finding.problem if problem else finding.problem is None


def test_the_check_finds_the_limits_that_apply_to_the_account_and_its_project():
    queue = {
        "max_queued": "[u:PBS_GENERIC=5],[u:pilot=50],[u:tom=1],[p:bio=2],[p:astro=30]",
        "max_queued_res.ncpus": "[u:PBS_GENERIC=41]",
        "queued_jobs_threshold": "[u:PBS_GENERIC=7]",
    }
    server = Server({"max_queued": "[o:PBS_ALL=900]"}, {"q": queue})
    places = (PLACE, PLACE._replace(entry="south"))
    batches = [batch({"queue": "q", "project": "astro"}, place=place, cpus=4) for place in places]
    found = list(server.findings(batches, "pilot", has_history=True))
    limits = [(each.max_pilots, each.places) for each in found if isinstance(each, SiteLimit)]
    assert limits == [(most, places) for most in (900, 50, 30, 10)]
    assert "more than 7 idle pilots" in found[-1].fix
