"""Follows docs/operating.md. Its sites are foreign, so their pilots go to the schedd that forwards none."""

import re
import subprocess
from functools import partial

from tests.daemon import COMMAND
from tests.grid import ROOT, TOOL
from tests.waiting import eventually

PRELUDE = f"""
pilot-broker() {{ {TOOL} as-pilot {COMMAND} "$@"; }}
runuser() {{ "${{@:4}}"; }}
umask 0
"""
NEEDS_A_REAL_HOST = re.compile("systemctl|pilot-broker probe")  # A parked probe never ends.


def follow(daemon, heading):
    """Writes the section's files and runs its commands. Returns what they print."""
    section = (ROOT / "docs/operating.md").read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    printed = ""
    for kind, text in re.findall(r"```(\w+)\n(.*?)```", section, re.DOTALL):
        if kind == "toml":
            (daemon.folder / text.split()[1]).write_text(text)
        elif not NEEDS_A_REAL_HOST.search(text):
            script = f"{PRELUDE}export PILOT_BROKER_CONFIG={daemon.config_file}\n{text}"
            done = subprocess.run(["bash", "-ec", script], cwd=daemon.folder, capture_output=True, text=True)
            assert done.returncode == 0, text + done.stdout + done.stderr
            printed += done.stdout
    return printed


def test_the_guide_takes_a_site_from_its_first_pilot_to_its_retirement(grid, daemons, scratch):
    for folder in ("entries.d", "credentials"):
        (scratch / folder).mkdir()
    (scratch / "credentials/north.token").write_text("token")
    (scratch / "pilot.sh").write_text("#!/bin/sh\n")
    backends = {"factory": {"type": "htcondor", "schedd": "parked@grid"}}
    daemon = daemons({"broker": {"include": ["entries.d/*.toml"]}, "backends": backends}).start()
    do = partial(follow, daemon)

    do("Add a site")
    daemon.reaches("north", idle=10)
    assert "5 idle at ce1" in do("A site is empty")
    do("A site is flooding")
    assert len(daemon.rows("select id from pilots where removal != '' and sub_entry = 'ce1'")) == 5
    assert "power work" in do("Plan a downtime")
    assert "renamed to oslo" in do("Rename a site")
    daemon.reaches("oslo", idle=10)
    do("Retire a site")
    eventually(lambda: grid.condor_q(daemon.name, schedd="parked@grid") == [])
    eventually(lambda: "oslo" not in daemon.command("status").stdout)
    do("Back up and restore")
    assert (scratch / "backups/before.db").stat().st_size
