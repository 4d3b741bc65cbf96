"""Runs commands on another machine with OpenSSH, over one connection and without a prompt."""

import asyncio
import getopt
import re
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import urlsplit

from broker.process import command
from broker.process.command import Result
from broker.process.environment import LOGIN_FILES, inherited

FAILED = 255  # ssh's own status. The remote command may have run all the same.

_SYNTAX = "1246ab:c:e:fgi:kl:m:no:p:qstvxAB:CD:E:F:GI:J:KL:MNO:P:Q:R:S:TVw:W:XYy"
_UNUSABLE = ("-f", "-n", "-s", "-t", "-G", "-M", "-N", "-O", "-Q", "-S", "-V", "-W")
# ssh takes the first value of each option, so these hold whatever the operator's configuration says.
_SETTINGS = (
    *("-oBatchMode=yes", "-oControlPersist=no", "-oRemoteCommand=none", "-oRequestTTY=no"),
    *("-oServerAliveCountMax=3", "-oServerAliveInterval=10"),
)


def split(ssh: Sequence[str]) -> tuple[str, Sequence[str]]:
    """The program and its arguments. The list need not begin with the program."""
    named = len(ssh) > 1 and not ssh[0].startswith("-") and (ssh[0].endswith("ssh") or "/" in ssh[0])
    return (ssh[0], ssh[1:]) if named else ("ssh", ssh)


def host(ssh: Sequence[str]) -> str:
    """Raises ValueError unless the arguments name one host."""
    example = 'write "account@host", or a list such as ["-p", "2222", "account@host"]'
    try:
        options, rest = getopt.gnu_getopt(list(split(ssh)[1]), _SYNTAX)
    except getopt.GetoptError as error:
        raise ValueError(f"{error.msg}: {example}") from None
    if len(rest) != 1 or rest[0].split() != rest or "\0" in "".join(ssh):
        raise ValueError(f"needs one destination and no command: {example}")
    if unusable := [option for option, _ in options if option in _UNUSABLE]:
        raise ValueError(f"{unusable[0]} would keep the broker's commands from working: leave it out")
    if rest[0].startswith("ssh://"):
        return urlsplit(rest[0]).hostname or rest[0]
    return rest[0].rpartition("@")[2]


def account(ssh: Sequence[str]) -> str:
    """`user@host`, or the host alone where OpenSSH's configuration chooses the user."""
    options, [destination] = getopt.gnu_getopt(list(split(ssh)[1]), _SYNTAX)
    user = dict(options).get("-l") or destination.removeprefix("ssh://").rpartition("@")[0]
    return f"{user}@{host(ssh)}" if user else host(ssh)


def command_line(words: Sequence[str]) -> str:
    """One line that sh, csh, fish and zsh all read as these words: the remote login shell may be any."""
    line = " ".join(map(_quoted, words))
    if "\n" in line:  # No way to quote it suits both sh and csh, so sh unpacks the line.
        packed = line.replace("\\", "\\\\").replace("\n", "\\n")
        return command_line(["sh", "-c", 'eval "exec $(printf %b "$1")"', "sh", packed])
    return line


def _quoted(word: str) -> str:
    if re.fullmatch(r"[\w./-][\w@%+=:,./-]*", word, re.ASCII):
        return word
    # Within single quotes, csh still reads `!` and fish still reads a backslash.
    return "'" + re.sub(r"['!\\]", r"'\\\g<0>'", word) + "'"


class Connection:
    """Opens at the first command, and again after it was lost. Its process is the daemon's child."""

    def __init__(self, ssh: Sequence[str]) -> None:
        self._program, self._arguments = split(ssh)
        self._master: asyncio.subprocess.Process | None = None
        self._folder: Path | None = None
        self._opening = asyncio.Lock()

    async def run(self, words: Sequence[str], *, timeout: float, stdin: bytes = b"") -> Result:
        """Ending ssh would not end the remote command, so that gets its own timeout."""
        try:
            async with asyncio.timeout(timeout), self._opening:
                folder = await self._open()
        except TimeoutError:
            return Result(FAILED, stderr="ssh could not connect in time")
        except OSError as error:
            return Result(FAILED, stderr=str(error))
        line = command_line(command.with_timeout(words, timeout))
        client = [*self._command(folder, "-oControlMaster=no"), line]
        return await command.run(client, timeout=timeout, stdin=stdin, environment=_environment())

    async def close(self) -> None:
        master, folder, self._master, self._folder = self._master, self._folder, None, None
        try:
            if master and master.returncode is None:
                await command.end(master)
        finally:
            if folder:
                shutil.rmtree(folder, ignore_errors=True)

    def _command(self, folder: Path, *options: str) -> list[str]:
        return [self._program, "-S", str(folder / "socket"), *options, *_SETTINGS, *self._arguments]

    async def _open(self) -> Path:
        master, folder = self._master, self._folder
        if master and master.returncode is None and folder and (folder / "socket").exists():
            return folder
        await self.close()
        # Not under state_dir: a socket's path must be short, and `plan` writes nothing there.
        folder = self._folder = Path(tempfile.mkdtemp(prefix="pilot-broker-ssh-"))
        try:
            await self._start(folder)
        except BaseException:
            await self.close()
            raise
        return folder

    async def _start(self, folder: Path) -> None:
        words = self._command(folder, "-N", "-oControlMaster=yes")
        with (folder / "log").open("wb") as log:
            streams = {"stdin": asyncio.subprocess.DEVNULL, "stdout": log, "stderr": log}
            master = self._master = await command.start(words, env=_environment(), **streams)
        while master.returncode is None and not (folder / "socket").exists():
            await asyncio.sleep(0.01)
        if master.returncode:
            message = (folder / "log").read_text(errors="replace").strip()
            raise ConnectionError(message or f"ssh ended with status {master.returncode}")


def _environment() -> dict[str, str]:
    return inherited("SSH_AUTH_SOCK", "SSH_SK_*", "GLOBUS_*", *LOGIN_FILES) | {
        "SHELL": "/bin/sh",  # ssh reaches a jump host through it; the account's may be nologin.
        "SSH_ASKPASS_REQUIRE": "never",  # BatchMode does not reach a jump host.
    }
