"""The cluster's side of each batch: a private folder with its script, secrets and output.

Only commands touch the folder, so the broker need not mount it. A login banner may precede their output.
"""

import asyncio
import io
import os
import re
import shlex
import tarfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

import structlog

from broker.backends.cluster.copies import renew_copies
from broker.backends.cluster.login import Command, Login
from broker.backends.output import LOG_BYTES, file_name, save
from broker.backends.protocol import CREDENTIAL_VARIABLES, BackendError, Batch
from broker.backends.renewal import Renewal
from broker.model.pilots import PilotRef

log = structlog.get_logger()

T = TypeVar("T")

_NOT_FOR_PILOTS = "SLURM_JWT SSH_AUTH_SOCK"  # A job inherits the environment of its submission.
_SOME_ARE_MISSING = (0, 1)
_BYTES_AT_ONCE = 32 * LOG_BYTES
_PATHS_AT_ONCE = 200


def chunks(items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


class WorkDir:
    def __init__(self, path: str | None, login: Login, state_dir: Path) -> None:
        # Not inside state_dir: the nodes must mount this folder, and should not see that one.
        default = ".pilot-broker" if login.host else f"{os.path.normpath(state_dir.absolute())}-work"
        self.path = PurePosixPath(path or default)
        self._login = login
        self._changing = asyncio.Lock()  # A renewal would make a folder again that was deleted under it.
        # The first release's default, where batches may still be.
        self._former = None if login.host else state_dir.absolute() / "work"

    def folder(self, batch: str) -> PurePosixPath:
        if not re.fullmatch("[0-9a-f]{16}", batch):
            raise BackendError(f"{batch!r} is not the id of a batch")
        if self._former and os.access(self._former / batch, os.F_OK):
            return PurePosixPath(self._former / batch)
        return self.path / batch

    def log(self, batch: str, name: str) -> str:
        return str(self.folder(batch) / "logs" / name)

    def pilot_file(self, pilot: PilotRef, kind: str) -> str:
        """Such as its `out`, in its batch's logs."""
        return self.log(pilot.batch, file_name(pilot.job_id, kind))

    def script(
        self, batch: Batch[Any], preamble: Sequence[str], run: Sequence[str], *, own_directory: bool
    ) -> str:
        """The job script. `preamble` sets PILOT_JOB_ID, and `run` runs "$@". Both may use `$batch`."""
        start = "" if self.path.is_absolute() else '"$HOME"/'
        lines = [
            "#!/bin/sh",
            "set -e",
            f"unset {_NOT_FOR_PILOTS}",
            f"batch={start}{shlex.quote(str(self.folder(batch.id)))}",
            *preamble,
            'export PILOT_JOB_ID PILOT_FILES="$batch/files"',
            *(f'export {CREDENTIAL_VARIABLES[key]}="$batch/{key}"' for key in batch.credential_files),
        ]
        if own_directory:
            lines += ['mkdir -p "$batch/run/$PILOT_JOB_ID"', 'cd "$batch/run/$PILOT_JOB_ID"']
        lines += ['set -- /bin/sh "$batch/start" "$batch"', *run]
        return "".join(f"{line}\n" for line in lines)

    async def make(self, batch: str) -> None:
        await self._login.output(Command(["mkdir", "-p", "-m", "700", str(self.folder(batch))]))

    async def stage(self, batch: Batch[Any]) -> None:
        try:
            archive = await asyncio.to_thread(_archive, batch)
        except OSError as error:
            raise BackendError(f"cannot read {error.filename}: {error.strerror}") from None
        folder = str(self.folder(batch.id))
        await self.make(batch.id)
        await self._login.output(Command(["tar", "-x", "-m", "-o", "-p", "-f", "-", "-C", folder]), archive)

    async def renew(self, renewals: Mapping[str, Renewal]) -> None:
        if by_folder := {str(self.folder(batch)): renewal for batch, renewal in renewals.items()}:
            async with self._changing:
                await renew_copies(self._login, by_folder)

    async def tails(self, paths: Sequence[str], size: int = LOG_BYTES) -> dict[str, str]:
        """The end of each file that exists."""
        found: dict[str, str] = {}
        for some in chunks(paths, min(_BYTES_AT_ONCE // size, _PATHS_AT_ONCE)):
            call = Command(["tail", "-v", "-c", str(size), *some])
            text = await self._login.output(call, ok=_SOME_ARE_MISSING)
            _, *parts = re.split(rf"(?:^|\n)==> ({'|'.join(map(re.escape, some))}) <==\n", text)
            found |= dict(zip(parts[::2], parts[1::2], strict=True))
        return found

    async def clean_up(self, log_dirs: Mapping[str, Path]) -> None:
        """Copy the batches' output here and delete their folders. After an error, the next call resumes."""
        deadline = time.monotonic() + self._login.timeout
        for batches in chunks(list(log_dirs), _PATHS_AT_ONCE):
            copies = await self._uncopied({self.log(batch, ""): log_dirs[batch] for batch in batches})
            for some in chunks(list(copies), _BYTES_AT_ONCE // LOG_BYTES):
                if time.monotonic() > deadline:
                    raise BackendError("pilots' output is still coming back; the rest follows next cycle")
                texts = await self.tails(some)
                await asyncio.to_thread(save, {copies[path]: text for path, text in texts.items()})
            await self.delete(batches)

    async def delete(self, batches: Sequence[str]) -> None:
        call = Command(["rm", "-rf", *(str(self.folder(batch)) for batch in batches)])
        async with self._changing:
            result = await self._login.run(call)
        if result.status == 1 and "rm: " in result.stderr:  # Trying again would only hold up later batches.
            log.warning("pilots left files that cannot be deleted", error=self._login.explain(call, result))
        elif result.status:
            raise BackendError(self._login.explain(call, result))

    async def _uncopied(self, log_dirs: Mapping[str, Path]) -> dict[str, Path]:
        call = Command(["find", *log_dirs, "-type", "f", "-size", "+0"])
        copies = {}
        for path in (await self._login.output(call, ok=_SOME_ARE_MISSING)).splitlines():
            folder, _, name = path.rpartition("/")
            if folder in log_dirs and re.fullmatch(r"\d[\w.-]*\.(out|err)", name):
                copies[path] = log_dirs[folder] / name
        return await asyncio.to_thread(
            lambda: {path: copy for path, copy in copies.items() if not copy.exists()}
        )


def _archive(batch: Batch[Any]) -> bytes:
    program = f"bin/{batch.executable.name}"
    # Not in the job's script, where a line of an argument could pass for a #BSUB directive.
    start = f'exec "$1"/{shlex.join([program, *batch.pilot.arguments])}\n'
    folders = dict.fromkeys(("bin", "files", "logs"), (b"", 0o700))
    members = {**folders, "start": (start.encode(), 0o600), program: (batch.executable.read_bytes(), 0o700)}
    for key, path in batch.credential_files.items():
        members[key] = path.read_bytes(), 0o600
    for path in batch.files:
        members[f"files/{path.name}"] = path.read_bytes(), 0o600 | path.stat().st_mode & 0o100
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.GNU_FORMAT) as archive:
        for name, (content, mode) in members.items():
            member = tarfile.TarInfo(name)
            member.type = tarfile.DIRTYPE if name in folders else tarfile.REGTYPE
            member.size, member.mode = len(content), mode
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()
