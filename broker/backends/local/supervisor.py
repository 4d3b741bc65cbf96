"""The local queue, and the process that starts its pilots.

It runs as a script that outlives the daemon, so it imports the standard library alone. The queue is one
file that is replaced whole: a reader needs no lock, and a change arrives entirely or not at all.
"""

import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, NotRequired, Self, TypedDict

WAKE = signal.SIGUSR1
_SIGNALS = {WAKE, signal.SIGCHLD}
_STARTS_AT_ONCE = 50
# Waits for a line, which is sent once the queue file records the start. So no unlisted pilot runs.
_GATE = ("/bin/sh", "-c", 'read -r _ && exec "$@" </dev/null', "pilot")


class Process(TypedDict):
    pid: int
    birth: str  # Boot id and start time, which differ if the pid is reused.


class QueuedBatch(TypedDict):
    place: list[str]  # Without the back end.
    submitted: float
    command: list[str]
    environment: dict[str, str]
    walltime: float | None
    log_dir: str


class Run(TypedDict):
    batch: str
    process: Process
    started: float
    removed: NotRequired[bool]


@dataclass
class Queue:
    slots: int = 0
    last_number: int = 0
    supervisor: Process | None = None
    batches: dict[str, QueuedBatch] = field(default_factory=dict)
    idle: dict[str, str] = field(default_factory=dict)  # Job id to batch, in order of arrival.
    held: dict[str, str] = field(default_factory=dict)
    running: dict[str, Run] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Idle pilots count as gone once their supervisor is dead, since nothing would start them."""
        dead = None
        while True:
            try:
                queue = cls(**json.loads((folder / "queue.json").read_bytes()))
            except FileNotFoundError:
                return cls()
            if queue.supervisor and is_alive(queue.supervisor):
                return queue
            if queue.supervisor in (None, dead):
                queue.supervisor, queue.idle = None, {}
                queue.running = {key: run for key, run in queue.running.items() if is_alive(run["process"])}
                return queue
            dead = queue.supervisor  # Read again: the supervisor may have changed the queue before it died.

    def write(self, folder: Path) -> None:
        live = {*self.idle.values(), *self.held.values(), *(run["batch"] for run in self.running.values())}
        self.batches = {key: batch for key, batch in self.batches.items() if key in live}
        _replace(folder / "queue.json", vars(self))


def _replace(path: Path, content: object) -> None:
    draft = path.with_suffix(".new")
    with draft.open("w") as file:
        file.write(json.dumps(content))
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


@contextmanager
def locked(folder: Path, give_up: Callable[[], bool] = lambda: False) -> Iterator[Queue]:
    with (folder / "lock").open("a") as lock:
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            if give_up():
                raise TimeoutError("another process keeps it locked")
            time.sleep(0.01)
        yield Queue.read(folder)


def identify(pid: int) -> Process:
    """`birth` is empty if the process has ended."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return Process(pid=pid, birth="")
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return Process(pid=pid, birth="" if state == b"Z" else f"{boot}/{int(fields[18])}")


def is_alive(process: Process) -> bool:
    return bool(process["birth"]) and identify(process["pid"]) == process


def signal_group(pid: int, number: signal.Signals) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, number)


def ending_file(folder: Path, batch: str, job_id: str) -> Path:
    return folder / batch / f"{job_id}.json"


def record_ending(folder: Path, batch: str, job_id: str, outcome: str, **details: Any) -> None:
    # A pilot without a record has the outcome "unknown", which is better than a queue that stops.
    with suppress(OSError):
        _replace(ending_file(folder, batch, job_id), {"outcome": outcome, "ended": time.time(), **details})
    shutil.rmtree(folder / batch / job_id, ignore_errors=True)


def _reap(child: subprocess.Popen[bytes]) -> tuple[int | None, float | None]:
    """The status and the cpu time of a child that has ended."""
    pid, status, usage = os.wait4(child.pid, os.WNOHANG)
    if not pid:
        return None, None
    child.returncode = os.waitstatus_to_exitcode(status)
    return child.returncode, usage.ru_utime + usage.ru_stime


class Supervisor:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.children: dict[str, subprocess.Popen[bytes]] = {}

    def serve(self) -> None:
        """Returns when no pilot is idle or running."""
        while True:
            with locked(self.folder) as queue:
                if queue.supervisor != identify(os.getpid()):
                    return  # The daemon died before it recorded this supervisor in the queue.
                ended = [key for key in list(queue.running) if self._collect(queue, key)]
                room = min(max(queue.slots - len(queue.running), 0), _STARTS_AT_ONCE)
                started = list(islice(queue.idle, room))
                for job_id in started:
                    self._start(queue, job_id)
                if not (queue.idle or queue.running):
                    queue.supervisor = None
                if ended or started or not queue.supervisor:
                    queue.write(self.folder)
            for job_id in started:
                if (child := self.children.get(job_id)) and child.stdin:
                    with suppress(BrokenPipeError), child.stdin:
                        child.stdin.write(b"\n")
            if not queue.supervisor:
                return
            # The end of a former supervisor's pilot brings no signal, hence the time-out.
            signal.sigtimedwait(_SIGNALS, 0.02 if started else 2)

    def _start(self, queue: Queue, job_id: str) -> None:
        batch_id = queue.idle.pop(job_id)
        batch = queue.batches[batch_id]
        work_dir, log_dir = self.folder / batch_id / job_id, Path(batch["log_dir"])
        started = time.time()
        try:
            work_dir.mkdir()
            with (log_dir / f"{job_id}.out").open("w") as out, (log_dir / f"{job_id}.err").open("w") as err:
                child = self.children[job_id] = subprocess.Popen(
                    [*_GATE, *batch["command"]],
                    cwd=work_dir,
                    env=batch["environment"] | {"PILOT_JOB_ID": job_id},
                    stdin=subprocess.PIPE,
                    stdout=out,
                    stderr=err,
                    start_new_session=True,
                    preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_SETMASK, ()),
                )
        except OSError as error:
            record_ending(self.folder, batch_id, job_id, "failed", message=f"could not start: {error}")
        else:
            queue.running[job_id] = Run(batch=batch_id, process=identify(child.pid), started=started)

    def _collect(self, queue: Queue, job_id: str) -> bool:
        """If the pilot has ended, record its outcome and return True."""
        run, child = queue.running[job_id], self.children.get(job_id)
        status, cpu_time = _reap(child) if child else (None, None)
        if status is None and (child or is_alive(run["process"])):
            return False
        if child:
            signal_group(child.pid, signal.SIGKILL)  # Processes that the pilot left behind.
            del self.children[job_id]
        walltime = queue.batches[run["batch"]]["walltime"]
        if run.get("removed"):
            outcome = "removed"
        elif status != 0 and walltime and time.time() - run["started"] >= walltime:
            outcome = "timed_out"
        else:
            outcome = {None: "unknown", 0: "completed"}.get(status, "failed")
        exit_code = 128 - status if status and status < 0 else status
        details = {"started": run["started"], "exit_code": exit_code, "cpu_time": cpu_time}
        record_ending(self.folder, run["batch"], job_id, outcome, **details)
        del queue.running[job_id]
        return True


def main() -> None:
    """Prints the id of a detached supervisor and exits, so that the daemon has no child to reap."""
    signal.pthread_sigmask(signal.SIG_SETMASK, _SIGNALS)
    if pid := os.fork():
        print(pid)
        return
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    Supervisor(Path(sys.argv[1])).serve()


if __name__ == "__main__":
    main()
