"""What a site's long hold reasons cost the worker that lists a schedd, beside short ones.

    testbed/grid as-pilot .venv/bin/python benchmarks/hold_reasons.py

It uses `parked@grid`. The exit status is 1 if the target is missed.
"""

import secrets
import subprocess
import sys

import htcondor2
from htcondor2 import JobAction

SCHEDD, PILOTS, TARGET = "parked@grid", 2000, 2
LISTING = """
import re, sys
from broker.backends.htcondor.listing import Lister
_, *parts = Lister("parked", sys.argv[1], None, sys.argv[2]).list(True, [])
peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
print(sum(len(job_ids) for part in parts for _, job_ids in part), peak)
"""


def peak_megabytes(length):
    schedd = htcondor2.Schedd(htcondor2.Collector().locate(htcondor2.DaemonType.Schedd, SCHEDD))
    name = f"bench-{secrets.token_hex(4)}"
    keys = {"executable": "/bin/true", "requirements": "false", "MY.GlideinFactory": f'"{name}"'}
    tagged = f'GlideinFactory == "{name}"'
    schedd.submit(htcondor2.Submit(keys), count=PILOTS)
    try:
        schedd.act(JobAction.Hold, tagged, ("x" * length, 0))
        listed, peak = subprocess.check_output([sys.executable, "-c", LISTING, SCHEDD, name]).split()
    finally:
        schedd.act(JobAction.Remove, tagged)
    if int(listed) != PILOTS:
        sys.exit(f"The listing has {int(listed)} of {PILOTS} pilots.")
    return int(peak) / 1024


if __name__ == "__main__":
    short, long = peak_megabytes(100), peak_megabytes(100_000)
    print(f"{PILOTS} hold reasons of 100 kB: {long:.0f} MB; of 100 B: {short:.0f} MB")
    print(f"ratio {long / short:.2f}, target {TARGET}")
    sys.exit(long / short > TARGET)
