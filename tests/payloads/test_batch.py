import subprocess
import sys
from pathlib import Path

import pytest
from pydantic import ValidationError

from broker.config.tables import Glidein
from tests.payloads.glideins import PLACE, batch_of

GLIDEIN = {"collector": "cm.example.org:9618", "token_file": "/etc/tokens/astro"}
SUM = "0" * 64


def test_the_script_passes_shellcheck_as_it_is_sent(tmp_path):
    batch = batch_of(tmp_path, GLIDEIN | {"setup": ["module load gcc"]}, walltime="1h")
    (tmp_path / "sent.sh").write_bytes(batch.generated[batch.executable])
    command = [Path(sys.executable).with_name("shellcheck"), tmp_path / "sent.sh"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")


def test_the_token_and_the_scripts_travel_as_files_and_nothing_is_read_or_written(tmp_path):
    batch = batch_of(tmp_path, GLIDEIN | {"validate": ["/opt/cvmfs.sh"]})
    assert batch.files == (Path("/etc/tokens/astro"), Path("/opt/cvmfs.sh"))
    assert batch.pilot.arguments == ()
    assert batch.executable.parent == tmp_path / "glideins"
    assert list(tmp_path.iterdir()) == []


def test_batches_share_a_script_until_something_in_it_differs(tmp_path):
    first = batch_of(tmp_path, GLIDEIN).executable
    assert batch_of(tmp_path, GLIDEIN, batch_id="1" * 16).executable == first
    assert batch_of(tmp_path, GLIDEIN, cpus=2).executable != first
    assert batch_of(tmp_path, GLIDEIN, place=PLACE._replace(client="bio")).executable != first


@pytest.mark.parametrize("attributes", [{"a-b": 1}, {"A": "x\nSTART = true"}, {"A": "x\\"}, {"A": '\\"'}])
def test_an_attribute_that_a_slot_cannot_carry_is_refused(tmp_path, attributes):
    with pytest.raises(ValueError, match="a slot cannot advertise"):
        batch_of(tmp_path, GLIDEIN, attributes=attributes)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"collector": ""}, "not an address"),
        ({"collector": "cm\nSTART = true"}, "not an address"),
        ({"tarball": "/opt/condor.tar.gz"}, "together"),
        ({"tarball": "condor.tar.gz", "tarball_sha256": SUM}, "absolute path"),
        ({"tarball": "/opt/condor.tar.gz", "tarball_sha256": "abc"}, "64 hexadecimal"),
        ({"validate": ["/a/check.sh", "/b/check.sh"]}, "names must differ"),
        ({"settings": {"A B": 1}}, "not the name"),
        ({"settings": {"A": "1\nB = 2"}}, "one line"),
    ],
)
def test_settings_that_could_not_work_are_refused(keys, message):
    with pytest.raises(ValidationError, match=message):
        Glidein.model_validate(GLIDEIN | keys)
