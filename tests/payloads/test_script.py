"""The glidein itself, on a node of the grid and against its collector."""

import hashlib
import http.server
import subprocess
import threading
import time
from functools import partial

import classad2
import pytest

from broker.backends import Renewal
from broker.config.tables import PilotSettings
from broker.demand.pool.ads import offer_ad
from broker.demand.pool.messages import Offer
from broker.demand.pool.slot import NEVER, shape_of
from broker.model.pilots import Ending, Outcome
from broker.orders.sealing import KEY_FILE, seal, write_key
from broker.policy.pool_tokens import had_expired_token
from broker.state.credentials import claims_of
from tests.backends.tokens import token
from tests.payloads.glideins import batch_of, write_token
from tests.waiting import eventually


def test_its_slot_has_the_pilots_shape_and_tags_and_it_leaves_for_lack_of_work(node, user):
    odd = 'a "b" $(LOG) $$(x) $ENV(HOME) `id` \\n é # \'$'
    node.token.write_bytes(b"\xef\xbb\xbf# for astro\r\n" + node.token.read_bytes().replace(b"\n", b" \r\n"))
    attributes = {
        "Odd": odd,
        "HasCVMFS": True,
        "CondorVersion": "$CondorVersion: 99.0.0 $",
        "OpSysAndVer": "Plan9",
    }
    shape = {"cpus": 3, "memory": 3000, "disk": 200, "attributes": attributes}
    node.start(idle_timeout="10s", shape=shape, settings={"Own": 5, "STARTD_ATTRS": "Own"})
    (slot,) = eventually(user.slots)
    expected = {
        "PartitionableSlot": True,
        "TotalSlotCpus": 3,
        "TotalSlotMemory": 3000,
        "TotalSlotDisk": 200 * 1024,
        "GLIDEIN_Entry_Name": "north",
        "GLIDEIN_Site": "north",
        "GLIDEIN_Sub_Entry": "default",
        "GLIDEIN_Client": "astro",
        "GLIDEIN_Backend": "cluster",
        "GLIDEIN_Job_Id": "7_1",
        "HasCVMFS": True,
        "CondorVersion": node.grid.run("condor_version").splitlines()[0],
        "Own": 5,
    }
    assert {name: slot.get(name) for name in expected} == expected
    assert node.grid.run("condor_status", slot["Name"], "-af", "Odd") == odd + "\n"
    assert slot["OpSysAndVer"].startswith("Debian")
    assert node.ending() == (0, "it left for lack of work")
    work = node.work()
    assert (work.jobs, work.busy, work.cpus, work.memory, work.disk, work.gpus) == (
        0,
        0,
        3,
        3000,
        200 * 1024,
        0,
    )
    assert (work.system, work.node) == (slot["OpSysAndVer"], "grid")
    assert work.waiting >= 3 * 10
    eventually(lambda: not user.slots())


def test_told_to_leave_it_hands_its_job_back_at_once(node, user):
    user.submit(script=f"touch {node.folder}/began; exec sleep 600")
    node.start()
    eventually((node.folder / "began").exists)
    node.signal("TERM")
    assert node.ending() == (0, "it was told to leave (SIGTERM)")
    assert (node.work().jobs, node.work().failed, node.work().busy) == (1, 1, 0)
    eventually(lambda: user.statuses() == [1])


def test_a_signal_ends_a_validation_script_that_hangs(node):
    script = node.folder / "hang.sh"
    script.write_text(f"#!/bin/sh\ntouch {node.folder}/began\nsleep 600\n")
    node.start(validate=[script])
    eventually((node.folder / "began").exists)
    node.signal("TERM")
    assert node.ending() == (0, "it was told to leave (SIGTERM)")


@pytest.mark.parametrize(("mark", "newline"), [("", "\n"), ("\ufeff", "\r\n")], ids=["clean", "from Windows"])
def test_failed_validation_ends_it_with_the_scripts_words(node, mark, newline):
    good, bad = node.folder / "good.sh", node.folder / "it's bad.sh"
    good.write_text("#!/bin/sh\ntrue\n")
    bad.write_text(f'{mark}#!/bin/sh\necho "no $REPOSITORY" >&2\nexit 3\n', newline=newline)
    node.start(setup=["export REPOSITORY=/cvmfs/astro"], validate=[good, bad])
    assert node.ending() == (12, "validation by it's bad.sh failed with status 3: no /cvmfs/astro")


@pytest.mark.parametrize(
    ("keys", "status", "words"),
    [
        ({"setup": ["set -eu", "false"]}, 10, "setup line 4 failed with status 1"),
        ({"setup": ["exit 0"]}, 10, "the setup lines ended the glidein"),
        ({"setup": ["TMPDIR=/nowhere"]}, 11, "cannot write to the scratch directory /nowhere"),
        ({"shape": {"disk": "900TB"}}, 11, "MB free, and the pilot needs"),
        ({"user": "root"}, 11, "does not run as root"),
        ({"validate": ["/nowhere/check.sh"]}, 12, "check.sh did not arrive"),
        ({"tarball": "/nowhere.tar", "tarball_sha256": "0" * 64}, 13, "cannot fetch"),
        ({"tarball": "/etc/hosts", "tarball_sha256": "0" * 64}, 14, "has the SHA-256"),
        ({"token_file": "/nowhere/token"}, 15, "did not arrive"),
        ({"token_file": "pid"}, 15, "holds no IDTOKEN"),
        ({"settings": {"SLOT_TYPE_1": "cpus=500"}}, 17, "HTCondor stopped by itself"),
        ({"shape": {"gpus": 99}}, 11, "fewer GPUs on the node than the pilot's 99"),
        ({"shape": {"gpus": 1, "whole_node": True}}, 11, "GPUs on the node"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_failure_has_its_status_and_says_why(node, keys, status, words):
    ending = node.start(**keys).ending()
    assert ending[0] == status
    assert words in ending[1]
    work = node.work()
    assert (work.jobs, work.startup) == (0, pytest.approx(work.cpus * work.age))


def test_with_a_token_that_the_pool_refuses_it_says_that_it_never_joined(node):
    node.token.write_text(node.token.read_text().strip()[:-8] + "AAAAAAAA\n")
    status, words = node.start(idle_timeout="10s").ending()
    assert status == 16
    assert words.startswith(f"it never joined the pool at {node.grid.collector}: ")
    assert "AUTHENTICATE" in words


def test_with_an_expired_token_it_leaves_at_once_and_the_broker_does_not_blame_the_site(node):
    node.token.write_bytes(token(exp=1_000_000_000, note="?>?>~~"))
    status, words = node.start(validate=["/nowhere/check.sh"]).ending()
    assert (status, words) == (19, "its token expired at 2001-09-09T01:46:40Z, before it could join the pool")
    assert had_expired_token(
        Ending(Outcome.FAILED, exit_code=status, message=f"glidein: {words}"), time.time()
    )


def test_it_takes_no_refused_or_older_token_and_when_its_own_ends_finishes_its_job_and_leaves(node, user):
    user.submit(
        2, script=f"touch {node.folder}/began; until test -e {node.folder}/go; do sleep 1; done; echo ok"
    )
    write_key(node.folder, "ba7c4", node.token)
    node.grid.run("chown", "pilot", node.folder / KEY_FILE)
    claims = claims_of(node.token.read_text())

    def offer_unsigned_token(issued):
        sealed = seal(node.folder, Renewal([token(claims["sub"], claims["iss"], iat=issued)]))
        node.order("ba7c4", SealedToken=f'"{sealed}"')

    offer_unsigned_token(claims["iat"] + 1)
    node.start()
    eventually((node.folder / "began").exists)
    said = (node.folder / "stdout").read_text
    assert -1 < said().find("until its pool accepts the renewed one") < said().find("joined")
    offer_unsigned_token(claims["iat"] - 1)
    eventually(lambda: "the renewed one was issued earlier" in said())
    write_token(node.grid, node.folder, lifetime=1)
    eventually(lambda: any(slot["GLIDEIN_ToRetire"] < time.time() for slot in user.slots_with_policy()))
    (node.folder / "go").touch()
    status, words = node.ending()
    assert (status, words.partition(" at ")[0]) == (0, "it retired, since its token ends")
    assert (user.outputs(), node.work().jobs, node.work().failed) == (["ok\n"], 1, 0)


def test_it_runs_the_htcondor_of_a_tarball(grid, node, user, scratch):
    tarball = scratch / "condor.tar"
    programs = "sbin/condor_master sbin/condor_startd sbin/condor_starter sbin/condor_procd bin/condor_status"
    files = [*programs.split(), "bin/condor_config_val", "libexec/condor"]
    grid.run("tar", "-cf", tarball, "-C", "/usr", "--transform", "s,^,condor-1.0/,", *files)
    user.submit(script="readlink /proc/$PPID/exe")
    node.start(tarball=str(tarball), tarball_sha256=hashlib.sha256(tarball.read_bytes()).hexdigest().upper())
    assert eventually(user.outputs)[0].endswith("/condor/condor-1.0/sbin/condor_starter\n")


def run_here(scratch, token_file, **keys):
    """On this machine, which has curl and need not have HTCondor."""
    batch = batch_of(scratch, {"collector": "127.0.0.1:1", "token_file": token_file, **keys})
    done = subprocess.run(
        ["bash", "-c", batch.generated[batch.executable]], cwd=scratch, capture_output=True, text=True
    )
    return done.returncode, done.stderr.splitlines()[-1]


def test_a_tarball_is_downloaded_and_checked(grid, as_pilot, scratch):
    subprocess.run(["tar", "-czf", scratch / "condor.tar.gz", "-T", "/dev/null"], check=True)
    digest, file = (
        hashlib.sha256((scratch / "condor.tar.gz").read_bytes()).hexdigest(),
        write_token(grid, scratch),
    )
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=scratch)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        whole = run_here(scratch, file, tarball=f"{url}/condor.tar.gz", tarball_sha256=digest)
        missing = run_here(scratch, file, tarball=f"{url}/other.tar.gz", tarball_sha256=digest)
        server.shutdown()
    assert whole == (13, "glidein: the HTCondor tarball has no sbin/condor_master")
    assert missing[0] == 13
    assert "404" in missing[1]


def test_a_scratch_folder_that_cannot_run_programs_ends_it_at_once(node):
    mount = 'mount -t tmpfs -o noexec tmpfs "$0" && exec runuser -u pilot -- "$1"'
    command = ["unshare", "--mount", "--propagation=private", "sh", "-c", mount]
    done = subprocess.run([*command, node.scratch, node.write_script()], capture_output=True, text=True)
    assert done.returncode == 11
    assert done.stderr.endswith(
        f"cannot run programs in the scratch directory {node.scratch}: set TMPDIR in setup\n"
    )


def test_shell_options_of_the_setup_lines_do_not_reach_the_script(node, user):
    user.submit(script="echo ok")
    node.start(setup=["set -Ceuf -o pipefail", "IFS=:", "shopt -s failglob", "trap 'exit 1' ERR"])
    eventually(lambda: node.work() and node.work().jobs == len(user.history("ProcId")) == 1)
    node.order(RetireAt=1)
    assert node.ending() == (0, "it retired at the broker's order")
    assert (user.outputs(), node.work().failed) == (["ok\n"], 0)


def test_a_node_without_htcondor_says_so(node):
    node.start(setup=["PATH=/usr/bin"])
    status, words = node.ending()
    assert status == 13
    assert "no condor_master" in words


# Each makes condor_submit add another clause to the requirements.
JOBS_THAT_RUN = [
    {},
    {"should_transfer_files": "if_needed"},
    {"request_cpus": 2, "request_disk": "10MB"},
    {"preserve_relative_paths": "true"},
    {"when_to_transfer_output": "on_success"},
    {"checkpoint_exit_code": 85, "transfer_checkpoint_files": "state"},
    {"encrypt_input_files": "secret"},
    {"transfer_plugins": "own=/bin/true", "transfer_input_files": "own://input"},
    {"transfer_input_files": "https://127.0.0.1:1/a, davs://127.0.0.1:1/b, file:///c"},
    {"deferral_time": "time()", "deferral_window": 3600},
    {"tool_daemon_cmd": "/bin/true"},
]
JOBS_THAT_DO_NOT = [
    {"should_transfer_files": "no"},
    {"request_disk": "3GB"},
    {"request_gpus": 1},
    {"request_licences": 1},
    {"universe": "java", "arguments": "Main"},
    {"docker_image": "debian"},
    {"container_image": "docker://debian"},
    {"encrypt_execute_directory": "true"},
    {"cuda_version": "12.1"},
    {"MY.RequireCommonFilesTransfer": "true"},
]


def test_the_slot_that_jobs_are_offered_takes_the_jobs_that_the_real_one_takes(grid, node, user):
    shape = {"cpus": 2, "memory": "1GB", "disk": "2GB"}
    kinds = [*JOBS_THAT_RUN, *JOBS_THAT_DO_NOT]
    user.submit_with_bindings(*(user.description(hold="true", **keys) for keys in kinds))
    node.start(shape=shape)
    eventually(user.slots_with_policy)

    def ads(*command):
        return list(classad2.parseAds(grid.run(*command, "-long"), classad2.ParserType.Old))

    [real] = ads("condor_status", "-constraint", f'GLIDEIN_Factory == "{user.broker_name}"')
    jobs = ads("condor_q", "-name", user.schedd, "-allusers", "-constraint", user.constraint)
    sizes = shape_of(PilotSettings.model_validate(shape))
    offered = offer_ad(
        Offer("north", sizes, {"GLIDEIN_Factory": user.broker_name, "GLIDEIN_ToDie": NEVER}, [])
    )
    for slot in (real, offered):
        assert [
            keys for keys, job in zip(kinds, jobs, strict=True) if job.symmetricMatch(slot)
        ] == JOBS_THAT_RUN


@pytest.mark.parametrize(("whole_node", "offered"), [(False, 2), (True, 3)])
def test_it_offers_the_gpus_that_it_asked_for_though_the_node_shows_more(node, user, whole_node, offered):
    found = node.folder / "gpus"
    found.write_text('DetectedGPUs="CUDA0, CUDA1, CUDA2"\n')
    settings = {"MACHINE_RESOURCE_INVENTORY_GPUs": f"/bin/cat {found}"}
    node.start(shape={"gpus": 2, "whole_node": whole_node}, settings=settings)
    assert eventually(user.slots)[0]["GPUs"] == offered
