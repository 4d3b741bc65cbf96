"""What is sent, and what is refused, judged from the text alone."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from broker.backends import Batch, Place, Refused
from broker.backends.htcondor import HTCondorBackend, HTCondorOptions, HTCondorSettings
from broker.config.tables import Credentials, PilotSettings

CONDOR, ARC, SLURM = "condor ce.example.org ce.example.org:9619", "arc ce.example.org", "batch slurm"
PLACE = Place("factory", "north", "ce1", "astro")
SHAPE = {"cpus": 8, "memory": "16GB", "disk": "2GB", "walltime": "1h30s", "gpus": 2}
REQUESTS = {"request_cpus": "8", "request_memory": "16384", "request_disk": "2097152", "request_gpus": "2"}
ON_TIMEOUT = {"periodic_remove": "JobStatus == 5 && member(HoldReasonCode, {46, 47})"}
PROXY = Credentials(proxy_file=Path("/p"))
BACKEND = HTCondorBackend("factory", HTCondorSettings(type="htcondor"), "site-a", Path("/state"))


def batch(grid_resource=None, submit=None, **pilot):
    options = HTCondorOptions(grid_resource=grid_resource, submit=submit or {})
    return Batch("0123456789abcdef", PLACE, 3, Path("/opt/pilot.sh"), PilotSettings(**pilot), options)


def sent(batch):
    return BACKEND.render(batch)["submit"]


def shape(grid_resource, **pilot):
    bare = sent(batch(grid_resource, **pilot, request=False))
    return {
        key: value for key, value in sent(batch(grid_resource, **pilot)).items() if bare.get(key) != value
    }


@pytest.mark.parametrize(
    ("grid_resource", "expected"),
    [
        (None, REQUESTS | ON_TIMEOUT | {"allowed_execute_duration": "3630", "allowed_job_duration": "3630"}),
        (
            CONDOR,
            REQUESTS
            | ON_TIMEOUT
            | {"MY.remote_AllowedExecuteDuration": "3630", "MY.remote_AllowedJobDuration": "3630"}
            | {"MY.xcount": "8", "MY.maxMemory": "16384", "MY.maxWallTime": "61"},
        ),
        (ARC, REQUESTS | {"request_memory": "2048", "arc_resources": "<WallTime>3630</WallTime>"}),
        (
            SLURM,
            {"MY.NodeNumber": "8", "MY.SMPGranularity": "8", "MY.GPUNumber": "2"}
            | {"request_memory": "16384", "batch_runtime": "3660"},
        ),
    ],
)
def test_the_shape_is_sent_as_the_grid_type_reads_it_or_not_at_all(grid_resource, expected):
    assert shape(grid_resource, **SHAPE) == expected


def test_arcs_memory_for_a_core_is_rounded_up():
    assert shape(ARC, cpus=3, memory="1000MB")["request_memory"] == "334"


def test_a_whole_node_is_asked_for_without_the_estimates():
    node = {"cpus": 8, "memory": "16GB", "disk": "2GB", "whole_node": True}
    assert shape(CONDOR, **node) == {"MY.WantWholeNode": "true"}
    assert shape(SLURM, **node) == {"MY.WholeNodes": "true", "MY.HostNumber": "1"}
    [resources] = shape(ARC, **node).values()
    assert "</SlotsPerHost><ExclusiveExecution>true</ExclusiveExecution>" in resources


@pytest.mark.parametrize(
    ("key", "spelled", "replaces"),
    [
        ("request_memory", "request_memory", "request_memory"),
        ("Request_Memory", "Request_Memory", "request_memory"),
        ("RequestCpus", "RequestCpus", "request_cpus"),
        ("+RequestCpus", "MY.RequestCpus", "request_cpus"),
        ("+XCOUNT", "MY.XCOUNT", "MY.xcount"),
        ("my.maxmemory", "my.maxmemory", "MY.maxMemory"),
        ("arguments", "arguments", "MY.Arguments"),
    ],
)
def test_an_operators_key_replaces_the_generated_one_in_any_spelling(key, spelled, replaces):
    expected = sent(batch(CONDOR, arguments=["a"], **SHAPE))
    del expected[replaces]
    assert sent(batch(CONDOR, {key: 5}, arguments=["a"], **SHAPE)) == expected | {spelled: "5"}


def test_the_later_of_an_operators_two_spellings_wins():
    own = sent(batch(submit={"+Fast": False, "my.fast": True})).items() - sent(batch()).items()
    assert own == {("my.fast", "true")}


@pytest.mark.parametrize(
    ("own", "expected"),
    [('"A=1 B=2"', '"PILOT_JOB_ID={} A=1 B=2"'), ("A=1;B=2", "PILOT_JOB_ID={};A=1;B=2")],
)
def test_an_operators_environment_and_files_are_added_to_the_pilots(own, expected):
    keys = {"environment": own, "transfer_input_files": "/b"}
    description = sent(replace(batch(submit=keys), files=(Path("/a"),)))
    assert description["environment"] == expected.format("$(ClusterId).$(ProcId)")
    assert description["transfer_input_files"] == "/a,/b"


def test_credentials_are_sent_as_paths():
    credentials = Credentials(scitoken_file=Path("/t"), proxy_file=Path("/p"))
    added = sent(replace(batch(CONDOR), credentials=credentials)).items() - sent(batch(CONDOR)).items()
    assert added == {("MY.ScitokensFile", '"/t"'), ("x509userproxy", "/p")}


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        *[
            (batch(submit={key: "1"}), "may not be set")
            for key in (
                *("+GlideinFactory", "my.glideinbatch", "+GLIDEINCLIENT", "MY.GlideinRequest", "+Owner"),
                *("+SubmitterGlobalJobId", "Queue", "max_materialize", "max_idle", "ProcId"),
            )
        ],
        (batch(submit={"queue 100 #": "1"}), "not a submit key"),
        (batch(submit={"a\n": "1"}), "not a submit key"),
        (batch(submit={"include : /x": "1"}), "not a submit key"),
        (batch(submit={"a": "1\nqueue 100"}), "one line"),
        (batch(submit={"a": "1 \\ "}), "backslash"),
        (batch("arc ce.example.org\nqueue 100"), "one line"),
        (batch("condr a b"), "use one of condor, arc, batch"),
        (batch("condor ce.example.org"), "its collector"),
        (batch("arc"), "needs more"),
        (batch(" "), "blank"),
        (batch(arguments=["two\nlines"]), "'\\n'"),
        (batch(SLURM, arguments=["`id`"]), "'`'"),
        (batch("slurm", arguments=["a\\b"]), "grid type batch"),
        (batch(submit={"Grid_Resource": SLURM}, arguments=["$HOME"]), "'$'"),
        (batch(ARC, arguments=["$HOME"]), "'$' to a job of grid type arc"),
        (batch(ARC, arguments=["`id`"]), "'`'"),
        (batch(ARC, arguments=["a\tb"]), "'\\t'"),
        (batch(ARC, {"environment": "A=a\tb"}), "the submit value"),
        (replace(batch(ARC), executable=Path("/my pilot.sh")), "' '"),
        (replace(batch(ARC), executable=Path("/it's.sh")), "the path"),
        (replace(batch(ARC), files=(Path("/a;b"),)), "';'"),
        (replace(batch(SLURM), credentials=PROXY), "deletes proxy_file"),
        (replace(batch(), executable=Path("/opt/$(x).sh")), "the path"),
        (replace(batch(), files=(Path("/a,b"),)), "','"),
        (replace(batch(SLURM), executable=Path("/my pilot.sh")), "' '"),
        (replace(batch(), place=PLACE._replace(request='a"b')), "the name"),
    ],
)
async def test_what_cannot_be_sent_as_written_is_refused_with_its_cause(wrong, cause):
    [problem] = BACKEND.problems(wrong)
    assert cause in problem
    assert await BACKEND.submit(wrong) == Refused(problem)


def test_what_arrives_at_an_arc_site_is_not_refused():
    arguments = ["a b", "", " ", "it's", 'say "x"', "<a&b>", "a;b|c*", "(x)", "é", "a\\b"]
    fine = batch(ARC, {"arguments": "$(ProcId)"}, arguments=arguments)
    assert BACKEND.problems(replace(fine, executable=Path("/é@+=:-_.sh"), credentials=PROXY)) == ()


def test_a_proxy_may_go_to_a_batch_system_on_another_machine():
    assert BACKEND.problems(replace(batch(f"{SLURM} me@login.example.org"), credentials=PROXY)) == ()


def test_an_attribute_may_be_called_queue():
    named = batch(CONDOR, {"+queue": '"long"'})
    assert (BACKEND.problems(named), sent(named)["MY.queue"]) == ((), '"long"')


@pytest.mark.parametrize(
    ("grid_resource", "hosts"),
    [
        (None, []),
        (CONDOR, ["ce.example.org"]),
        ("condor s@CE.example.org cm.example.org:9618", ["ce.example.org", "cm.example.org"]),
        ("arc https://ce.example.org:443/arex", ["ce.example.org"]),
        ("arc [2001:db8::1]:443", ["2001:db8::1"]),
        (SLURM, []),
        ("batch slurm --rgahp-key /etc/key --rgahp-nopass me@login.example.org:22", ["login.example.org"]),
    ],
)
def test_hosts_come_from_the_grid_resource(grid_resource, hosts):
    assert BACKEND.hosts(HTCondorOptions(grid_resource=grid_resource)) == hosts


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [("broker.backends.htcondor", "htcondor2"), ("broker.backends.htcondor.listing", "pydantic")],
)
def test_the_daemon_loads_no_bindings_and_a_worker_no_pydantic(module, unwanted):
    script = f"import sys, {module}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.split()
    assert module in loaded
    assert unwanted not in loaded
