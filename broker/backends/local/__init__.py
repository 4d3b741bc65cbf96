"""Runs pilots on this machine, `slots` at a time."""

import asyncio
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import structlog
from pydantic import Field

from broker.backends.local import supervisor
from broker.backends.local.supervisor import Queue, QueuedBatch
from broker.backends.output import add_error_lines, log_files, read_logs, read_outputs
from broker.backends.protocol import (
    BROKERS_ACCOUNT,
    CREDENTIAL_VARIABLES,
    Backend,
    BackendError,
    Batch,
    Finding,
    Logs,
)
from broker.backends.renewal import LARGEST_COPY, Renewal
from broker.config.fields import Count, Table
from broker.config.tables import BackendSettings
from broker.model.pilots import Ending, Outcome, PilotRef, Place, Seen, State
from broker.model.replies import Accepted, Listing, Refused
from broker.process.environment import inherited

T = TypeVar("T")

log = structlog.get_logger()

_PYTHON = (sys.executable, "-I", "-S")
_LOGINS = ("~/.condor", "~/.pgpass", "~/.ssh")  # Credentials for other back ends and the database.
_TO_HIDE = "let this account make user namespaces; under systemd, install the drop-in local.conf"


class LocalSettings(BackendSettings):
    slots: Count = Field(default_factory=lambda: os.cpu_count() or 1)


class LocalBackend(Backend[LocalSettings, Table]):
    Settings = LocalSettings
    _closed = False

    @property
    def _folder(self) -> Path:
        return self.state_dir.absolute() / "local" / self.broker_name / self.name

    @cached_property
    def _changing(self) -> asyncio.Lock:
        """A renewal would leave a secret in a folder that is being deleted."""
        return asyncio.Lock()

    def account(self, options: Table) -> str:
        return BROKERS_ACCOUNT

    def renews(self, options: Table) -> bool:
        return True

    def local_files(self, batch: Batch[Table]) -> Mapping[Path, int]:
        return {**super().local_files(batch), batch.executable: os.X_OK}

    def render(self, batch: Batch[Table]) -> Mapping[str, object]:
        return {"command": _command(batch)}

    async def list(self, *, everything: bool) -> Listing:
        return await self._call(lambda: Listing(tuple(self._pilots(Queue.read(self._folder)))))

    async def submit(self, batch: Batch[Table]) -> Accepted | Refused:
        try:
            return await self._call(lambda: self._submit(batch))
        except BackendError as error:
            return Refused(str(error))  # Writing the queue is the last step that can fail.

    async def remove(self, pilots: Sequence[PilotRef], *, spare_started: bool, force: bool = False) -> None:
        def remove() -> None:
            with self._editing() as queue:
                for pilot in pilots:
                    run = queue.running.get(pilot.job_id)
                    if _take(queue.idle, pilot) or _take(queue.held, pilot):
                        supervisor.record_ending(self._folder, pilot.batch, pilot.job_id, Outcome.REMOVED)
                    elif run and run["batch"] == pilot.batch and not spare_started:
                        run["removed"] = True
                        if supervisor.is_alive(run["process"]):
                            stop = signal.SIGKILL if force else signal.SIGTERM
                            supervisor.signal_group(run["process"]["pid"], stop)

        await self._call(remove)

    async def release(self, pilots: Sequence[PilotRef]) -> None:
        def release() -> None:
            with self._editing() as queue:
                queue.idle |= {pilot.job_id: pilot.batch for pilot in pilots if _take(queue.held, pilot)}

        await self._call(release)

    async def outcomes(self, pilots: Sequence[PilotRef]) -> Mapping[PilotRef, Ending]:
        return await self._call(lambda: add_error_lines(dict(self._endings(pilots)), self.log_dir))

    async def logs(self, pilot: PilotRef) -> Logs:
        return await self._call(lambda: read_logs(*log_files(self.log_dir(pilot.batch), pilot.job_id)))

    async def outputs(self, pilots: Sequence[PilotRef]) -> Mapping[PilotRef, str]:
        files = {pilot: log_files(self.log_dir(pilot.batch), pilot.job_id) for pilot in pilots if pilot.batch}
        return await self._call(lambda: read_outputs(files))

    async def renew(self, renewals: Mapping[str, Renewal]) -> None:
        def renew() -> None:
            errors = []
            for batch, renewal in renewals.items():
                try:
                    _renew(self._folder / batch, renewal)
                except OSError as error:  # A pilot can spoil its own folder.
                    errors.append(error)
            if errors:
                raise errors[0]

        async with self._changing:
            await self._call(renew)

    async def clean_up(self, batches: Sequence[str]) -> None:
        for batch in batches:
            async with self._changing:
                await asyncio.to_thread(shutil.rmtree, self._folder / batch, ignore_errors=True)

    async def diagnose(self, batches: Sequence[Batch[Table]]) -> Sequence[Finding]:
        paths = {batch.executable for batch in batches if batch.executable not in batch.generated}
        unusable = sorted(path for path in paths if not shutil.which(path))
        found = [Finding(str(path), "it is not an executable file", f"chmod +x {path}") for path in unusable]
        if problem := await self._call(self._try_hiding):
            found.append(Finding("pilots can read state_dir", problem, _TO_HIDE))
        return found

    async def close(self) -> None:
        self._closed = True

    async def _call(self, function: Callable[[], T]) -> T:
        try:
            return await asyncio.to_thread(function)
        except (OSError, ValueError, subprocess.SubprocessError) as error:
            raise BackendError(f"the queue in {self._folder}: {error}") from error

    @contextmanager
    def _editing(self) -> Iterator[Queue]:
        """Lock the queue. Afterwards, write it and wake or start its supervisor."""
        deadline = time.monotonic() + self.settings.timeout
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with supervisor.locked(self._folder, lambda: self._closed or time.monotonic() > deadline) as queue:
            yield queue
            queue.slots = self.settings.slots
            if queue.supervisor:
                with suppress(ProcessLookupError):
                    os.kill(queue.supervisor["pid"], supervisor.WAKE)
            elif queue.idle or queue.running:
                queue.supervisor = self._start_supervisor()
            queue.write(self._folder)

    def _start_supervisor(self) -> supervisor.Process:
        with (self._folder / "supervisor.log").open("a") as errors:
            pid = subprocess.check_output(
                [*_PYTHON, supervisor.__file__, self._folder],
                cwd="/",
                env=inherited(),
                stdin=subprocess.DEVNULL,
                stderr=errors,
                start_new_session=True,
                timeout=self.settings.timeout,
            )
        return supervisor.identify(int(pid))

    def _try_hiding(self) -> str:
        """Why pilots cannot be kept from state_dir on this machine; empty if they can."""
        with tempfile.TemporaryDirectory(prefix="pilot-broker-") as folder:
            words = [*_hiding(Path(folder), [Path(folder)], []), "true"]
            trial = subprocess.run(
                words, cwd=folder, capture_output=True, text=True, timeout=self.settings.timeout
            )
        return (trial.stderr.strip() or f"status {trial.returncode}") if trial.returncode else ""

    @cached_property
    def _can_hide(self) -> bool:
        if problem := self._try_hiding():
            log.warning("pilots can read state_dir", backend=self.name, error=problem, fix=_TO_HIDE)
        return not problem

    def _submit(self, batch: Batch[Table]) -> Accepted | Refused:
        if not shutil.which(batch.executable):
            return Refused(f"{batch.executable} is not an executable file")
        files = self._folder / batch.id / "files"
        paths = {"PILOT_FILES": files}
        hidden: list[Path | str] = [self.state_dir, *map(os.path.expanduser, _LOGINS), *batch.private_paths]
        can_hide = self._can_hide  # The first test is too slow to run under the queue's lock.
        with self._editing() as queue:
            files.mkdir(mode=0o700, parents=True)
            for path in batch.files:
                shutil.copy(path, files)
            shown = [batch.executable, files]
            for key, path in batch.credential_files.items():
                own = _renewable(path, hidden, files.with_name("credentials") / key)
                paths[CREDENTIAL_VARIABLES[key]] = own
                shown.append(own if own == path else own.parent)
            hiding = _hiding(files.parent, hidden, shown) if can_hide else []
            queue.batches[batch.id] = QueuedBatch(
                place=[*batch.place[1:]],
                submitted=time.time(),
                command=[*hiding, *_command(batch)],
                environment=inherited() | {name: str(path) for name, path in paths.items()},
                walltime=batch.pilot.walltime,
                log_dir=str(self.log_dir(batch.id).absolute()),
            )
            queue.last_number += 1
            job_ids = [f"{queue.last_number}.{index}" for index in range(batch.count)]
            (queue.held if batch.held else queue.idle).update(dict.fromkeys(job_ids, batch.id))
        return Accepted(job_ids)

    def _pilots(self, queue: Queue) -> Iterator[Seen]:
        places = {key: Place(self.name, *batch["place"]) for key, batch in queue.batches.items()}

        def seen(job_id: str, batch: str, state: State, started: float | None, reason: str = "") -> Seen:
            submitted = queue.batches[batch]["submitted"]
            return Seen(job_id, places[batch], batch, state, state.value, submitted, started, reason)

        for job_id, batch in queue.idle.items():
            yield seen(job_id, batch, State.IDLE, None, "waiting for a free slot")
        for job_id, batch in queue.held.items():
            yield seen(job_id, batch, State.HELD, None, "submitted on hold")
        for job_id, run in queue.running.items():
            state = State.LEAVING if "removed" in run else State.RUNNING
            yield seen(job_id, run["batch"], state, run["started"])

    def _endings(self, pilots: Sequence[PilotRef]) -> Iterator[tuple[PilotRef, Ending]]:
        for pilot in pilots:
            file = supervisor.ending_file(self._folder, pilot.batch, pilot.job_id)
            with suppress(FileNotFoundError):
                record = json.loads(file.read_bytes())
                yield pilot, Ending(Outcome(record.pop("outcome")), **record)


def _command(batch: Batch[Table]) -> list[str]:
    # `timeout` enforces the wall time (0 is none) even without the supervisor, and also
    # follows the SIGTERM of a removal with SIGKILL.
    limit = f"{batch.pilot.walltime or 0:.10g}s"
    return ["timeout", "--kill-after=10s", limit, str(batch.executable), *batch.pilot.arguments]


def _hiding(folder: Path, hidden: Sequence[Path | str], shown: Sequence[Path]) -> list[str]:
    """The words that run a command under hide.py."""
    view = {"hidden": hidden, "shown": shown}
    (folder / "view.json").write_text(json.dumps(view, default=os.path.abspath))
    return [*_PYTHON, str(Path(__file__).with_name("hide.py")), str(folder / "view.json")]


def _renewable(path: Path, hidden: Sequence[Path | str], copy: Path) -> Path:
    """A file in a hidden folder is copied: shown by a mount, it would never change for a running pilot."""
    if {Path(each).resolve() for each in hidden}.isdisjoint(path.resolve().parents):
        return path
    copy.parent.mkdir(mode=0o700, exist_ok=True)
    shutil.copy(path, copy)
    return copy


def _renew(folder: Path, renewal: Renewal) -> None:
    for copy in [*folder.glob("files/*"), *folder.glob("credentials/*")]:
        is_small = copy.is_file() and copy.stat().st_size < LARGEST_COPY
        if is_small and (fresh := renewal.replacement(copy.read_bytes())):
            draft = folder / "renewal"
            draft.touch(0o600)
            draft.write_bytes(fresh)
            draft.replace(copy)


def _take(waiting: dict[str, str], pilot: PilotRef) -> bool:
    return waiting.get(pilot.job_id) == pilot.batch and bool(waiting.pop(pilot.job_id))
