"""The daemon's engine, with its database, on a real Slurm; each figure beside the bare commands.

    testbed/grid as-pilot .venv/bin/python benchmarks/slurm.py

It sends 10,000 jobs, of which none starts. Slurm lists ended jobs for five minutes, so use a fresh grid.
The exit status is 1 if a target is missed.
"""

import asyncio
import gc
import logging
import os
import secrets
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from random import Random
from statistics import median

import structlog

from broker import parts
from broker.cli import GC_THRESHOLDS
from broker.daemon.main import PARTS
from broker.daemon.state import own_store
from broker.engine.engine import Engine
from broker.state.clock import Clock

BATCH, WAITING = 1000, "--begin=now+1day"
CONFIG = f"""
[broker]
name = "{{name}}"
state_dir = "state"
interval = "1h"
[backends.cluster]
type = "slurm"
[defaults]
backend = "cluster"
limits = {{{{ max_idle = {BATCH}, max_total = {BATCH} }}}}
pilot.executable = "/bin/true"
slurm.arguments = ["{WAITING}"]
"""
ENTRY = '[entries.e{0}]\n[[demand]]\ntype = "static"\nclient = "astro"\nentry = "e{0}"\nidle = {1}\n'


def timed(*command):
    began = time.monotonic()
    subprocess.run(command, check=True, stdout=subprocess.PIPE, cwd="/")
    return time.monotonic() - began


def jobs(prefix):
    lines = subprocess.check_output(["squeue", "--me", "--array", "--noheader", "--format=%i %j"], text=True)
    return [line.split()[0] for line in lines.splitlines() if line.partition(" ")[2].startswith(prefix)]


def cancel(prefix):
    if arrays := {job.partition("_")[0] for job in jobs(prefix)}:
        timed("scancel", *arrays)


def configured(folder, name, entries):
    path = Path(folder, "broker.toml")
    path.write_text(CONFIG.format(name=name) + "".join(ENTRY.format(n, BATCH) for n in range(entries)))
    return parts.load_config(path)


async def fill(engine, config):
    """The seconds from a new entry's arrival until Slurm has accepted its pilots and they are stored."""
    runner, accepted = engine.runners["cluster"], engine.ledger.tracker("cluster").by_job
    began = time.monotonic()
    await engine.reload(config)
    async with asyncio.timeout(120):
        while len(accepted) < len(config.entries) * BATCH or runner.submitting.locked():
            await asyncio.sleep(0.002)
    return time.monotonic() - began


async def steady(runner, what):
    """The baseline is a row for each pilot. Plain `squeue`, with a row for each array, is shown beside it."""
    ours, bare, plain = [], [], []
    for _ in range(23):
        bare.append(timed("squeue", "--array"))
        plain.append(timed("squeue"))
        await runner.cycle()
        assert runner.error is None, runner.error
        ours.append(runner.cycle_seconds)
    ours, bare, plain = (median(times[2:]) for times in (ours, bare, plain))
    print(f"{what}: {ours:.4f} s, squeue --array {bare:.4f} s, ratio {ours / bare:.2f} (at most 2)")
    print(f"  plain squeue {plain:.4f} s, ratio {ours / plain:.2f}")
    return ours <= 2 * bare


async def measure(engine, folder, name):
    fills = []
    for entries in range(1, 10):
        await asyncio.sleep(1)  # The last fill's listing is over.
        fills.append(await fill(engine, configured(folder, name, entries)))
    assert len(jobs(name)) == 9 * BATCH

    runner = engine.runners["cluster"]
    await asyncio.sleep(1)
    met = [await steady(runner, "steady cycle, 9000 pilots")]
    timed("scontrol", "hold", jobs(name)[0])  # From here on it must list task by task.
    met.append(await steady(runner, "the same with one held"))

    ours = median(fills)
    bare = sum(timed("sbatch", f"--job-name={name}-bare", WAITING, "--wrap=true") for _ in range(BATCH))
    print(f"fill 1000: {ours:.3f} s, 1000 sbatch calls {bare:.1f} s, {bare / ours:.0f} times (at least 50)")
    return all(met) and bare >= 50 * ours


async def main():
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.WARNING))
    gc.set_threshold(*GC_THRESHOLDS)
    print(f"load {os.getloadavg()[0]:.1f}")
    name = f"speed-{secrets.token_hex(4)}"
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, own_store(configured(folder, name, 0)) as store:
        engine = Engine(configured(folder, name, 0), PARTS, store, store.load(time.time()), Clock(), Random())
        running = asyncio.create_task(engine.run())
        try:
            return await measure(engine, folder, name)
        finally:
            running.cancel()
            with suppress(asyncio.CancelledError):
                await running
            cancel(name)


if __name__ == "__main__":
    sys.exit(not asyncio.run(main()))
