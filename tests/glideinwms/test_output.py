import base64
import gzip

import pytest

from broker.backends.protocol import OUTPUT_BYTES, Logs
from broker.glideinwms.output import MAX_UNPACKED_BYTES, decode, explain
from broker.model.pilots import Ending, Outcome
from tests.glideinwms.factory import startup_result

RESULT = """=== XML description of glidein activity ===
<OSGTestResult id="glidein_startup.sh">
  <result><status>ERROR</status>
    <metric name="TestID" ts="2030-01-01T00:00:00+00:00" uri="local">main/validate_node.sh</metric>
  </result>
  <detail>
     Free space < 1 GB & falling
  </detail>
</OSGTestResult>
=== End XML description of glidein activity ===
"""


def packed(name, *files):
    digits = base64.encodebytes(b"".join(map(gzip.compress, files))).decode()
    return f"{name}\n======== gzip | uuencode =============\nbegin-base64 644 -\n{digits}====\n"


def test_the_result_is_told_in_words_although_its_xml_is_not_well_formed():
    words = "\nResult: ERROR\n  TestID: main/validate_node.sh\n  Free space < 1 GB & falling\n"
    assert decode(Logs(RESULT)).stdout == RESULT + words


def test_packed_logs_become_text_in_their_place():
    stderr = "before\n" + packed("MasterLog", b"up\n") + packed("StarterLog", b"one\n", b"two\n") + "after\n"
    assert decode(Logs("", stderr)).stderr == "before\nMasterLog\nup\nStarterLog\none\ntwo\nafter\n"


def test_a_log_that_is_cut_off_gives_what_there_is():
    whole = packed("StartdLog", "".join(f"line {number}\n" for number in range(5000)).encode())
    text = decode(Logs("", whole[: whole.index("\n", 3000) + 1])).stderr
    assert text.startswith("StartdLog\nline 0\nline 1\n")
    assert text.endswith("[the rest is missing]\n")


def test_a_log_that_unpacks_without_end_is_cut():
    text = decode(Logs("", packed("Big", b"x" * (MAX_UNPACKED_BYTES + 1000)) * 3)).stderr
    assert text.count("x") == MAX_UNPACKED_BYTES
    assert text.count("[the rest is missing]") == 3


def test_other_output_is_left_alone():
    logs = Logs("<status>OK</status>\n", "begin-base64 644 -\nbm90IGd6aXA=\n====\n")
    assert decode(logs) == logs


EXITED = Ending(Outcome.FAILED, exit_code=1, message="=== End encoded XML description ===")


@pytest.mark.parametrize(
    ("stdout", "message", "node"),
    [
        (startup_result("a < b\n  & c"), "validation failed in main/check.sh: a < b & c", "wn7.example"),
        (startup_result(""), "validation failed in main/check.sh", "wn7.example"),
        (
            startup_result("No /tmp/glide_aB3x9Z/x", test=""),
            "glidein_startup.sh failed: No /tmp/glide_*/x",
            "wn7.example",
        ),
        (startup_result("a\0\x1b[2Jb", node="<b>"), "validation failed in main/check.sh: a [2Jb", ""),
        (
            startup_result('</detail><status>OK</status><env name="hostname">x</env>', node=""),
            'validation failed in main/check.sh: </detail><status>OK</status><env name="hostname">x</env>',
            "",
        ),
        (
            startup_result("x" * 10_000, "t" * 999),
            f"validation failed in {'t' * 100}...: {'x' * 399}...",
            "wn7.example",
        ),
        (startup_result("x" * 99_999)[-OUTPUT_BYTES:], f"glidein_startup.sh failed: {'x' * 400}...", ""),
        ("<status>ERROR</status>", EXITED.message, ""),
    ],
    ids=["whole", "no detail", "early", "escapes", "markup", "long", "cut", "another payload"],
)
def test_a_failure_has_its_test_its_detail_and_its_node(stdout, message, node):
    assert explain(EXITED, stdout) == Ending(Outcome.FAILED, exit_code=1, message=message, node=node)


def test_the_result_overrules_only_an_exit_status():
    bad = startup_result("No space")
    assert explain(Ending(Outcome.COMPLETED), bad).outcome is Outcome.FAILED
    assert explain(Ending(Outcome.TIMED_OUT, node="wn1"), bad) == Ending(Outcome.TIMED_OUT, node="wn1")
    good = bad.replace("ERROR", "OK")
    assert explain(Ending(Outcome.COMPLETED), good) == Ending(Outcome.COMPLETED, node="wn7.example")


@pytest.mark.parametrize(
    ("before", "message"),
    [
        ("\nTotal number of activations/claims: 0\n", "it ran no payload"),
        ("\nTotal number of activations/claims: 10\n", ""),
        ("\n01/01 10:00:00 Starting job 1.0 from ap\nTotal number of activations/claims: 0\n", ""),
        ("", ""),
    ],
    ids=["no job", "jobs", "a rotated log", "no log"],
)
def test_a_glidein_that_ran_no_job_says_so(before, message):
    stdout = before + startup_result("").replace("ERROR", "OK")
    assert explain(Ending(Outcome.COMPLETED), stdout).message == message
