"""The daemon's engine, with its database, on a real Kubernetes API server; a steady cycle beside kubectl.

    make kubernetes && .venv/bin/python -m benchmarks.kubernetes

It needs root. The engine makes 2,000 pods, which sleep on the tests' stand-in for a kubelet.
The exit status is 1 if a target is missed.
"""

import asyncio
import gc
import logging
import os
import resource
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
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
from broker.model.pilots import State
from broker.state.clock import Clock
from tests.backends.kubernetes.namespace import Cluster
from tests.kubernetes import SEARCHED, ControlPlane

PODS, ROUNDS = 2000, 11
CONFIG = f"""
[broker]
name = "speed"
state_dir = "state"
interval = "1h"
[backends.k]
type = "kubernetes"
kubeconfig = "kubeconfig"
namespace = "pilots"
[entries.pods]
backend = "k"
limits = {{ max_idle = {PODS}, max_total = {PODS} }}
kubernetes = {{ image = "registry.example/pilot:1" }}
pilot = {{ executable = "pilot.sh", cpus = 1, memory = "1GB", walltime = "2h" }}
[[demand]]
type = "static"
client = "astro"
entry = "pods"
idle = {PODS}
"""


def cpu_time():
    """Of this process, its threads, and its children that have ended."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


async def timed(work):
    wall, cpu = time.monotonic(), cpu_time()
    await work
    return time.monotonic() - wall, cpu_time() - cpu


async def kubectl(cluster, *arguments):
    """With the broker's account. Its output is thrown away unread."""
    own = [f"--kubeconfig={cluster.kubeconfig}", f"--cache-dir={cluster.kubeconfig.with_name('cache')}"]
    command = [shutil.which("kubectl", path=SEARCHED), *arguments, f"--namespace={cluster.namespace}", *own]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


async def cycle(runner):
    """All that the daemon does for a back end in each interval."""
    await runner.cycle()
    assert runner.error is None, runner.error
    await runner._do_upkeep()


async def longest_stall(work):
    task, longest = asyncio.create_task(work), 0
    while not task.done():
        began = time.monotonic()
        await asyncio.sleep(0.001)
        longest = max(longest, time.monotonic() - began)
    await task
    return longest


async def steady(runner, cluster):
    """Most of the baseline is kubectl's own decoding and printing, so a bare download is shown beside it."""
    print(f"load {os.getloadavg()[0]:.1f}")
    rounds = [
        (
            await timed(cycle(runner)),
            await timed(kubectl(cluster, "get", "pods", "-o", "json")),
            await timed(kubectl(cluster, "get", "--raw", f"/api/v1/namespaces/{cluster.namespace}/pods")),
        )
        for _ in range(1 + ROUNDS)
    ]
    met = []
    for index, what in enumerate(("wall", "CPU")):
        ours, bare, raw = (median(each[index] for each in side) for side in zip(*rounds[1:], strict=True))
        print(f"{what} time: {ours:.3f} s, kubectl {bare:.3f} s, ratio {ours / bare:.2f} (at most 1)")
        print(f"  kubectl get --raw {raw:.3f} s, ratio {ours / raw:.2f}")
        met.append(ours <= bare)
    return all(met)


async def measure(engine, cluster):
    began = time.monotonic()
    async with asyncio.timeout(1800):
        while "k" not in engine.runners or len(engine.ledger.tracker("k").by_job) < PODS:
            await asyncio.sleep(0.1)
        print(f"made {PODS} pods in {time.monotonic() - began:.0f} s")
        runner, pilots = engine.runners["k"], engine.ledger.tracker("k").by_job
        while any(pilot.state is not State.RUNNING for pilot in pilots.values()):
            await asyncio.sleep(5)
            await cycle(runner)

    met = await steady(runner, cluster)
    stalls = [await longest_stall(cycle(runner)) for _ in range(ROUNDS)]
    print(f"longest stall of the event loop: {max(stalls):.3f} s, in the median cycle {median(stalls):.3f} s")
    assert Counter(pod["status"]["phase"] for pod in cluster.pods()) == {"Running": PODS}
    assert len(pilots) == PODS
    return met


async def main(folder):
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.WARNING))
    gc.set_threshold(*GC_THRESHOLDS)
    cluster = Cluster(ControlPlane(secrets.token_hex(8), os.getpid()), "pilots", folder / "kubeconfig")
    (folder / "pilot.sh").write_text("#!/bin/sh\nexec sleep infinity\n")
    (folder / "pilot.sh").chmod(0o755)
    (folder / "broker.toml").write_text(CONFIG)
    config = parts.load_config(folder / "broker.toml")
    with own_store(config) as store:
        engine = Engine(config, PARTS, store, store.load(time.time()), Clock(), Random())
        running = asyncio.create_task(engine.run())
        try:
            return await measure(engine, cluster)
        finally:
            running.cancel()
            with suppress(asyncio.CancelledError):
                await running


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        sys.exit(not asyncio.run(main(Path(name))))
