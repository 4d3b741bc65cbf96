"""Where a cluster's commands run: here or over SSH, as the broker's account or through sudo."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from broker.backends.protocol import BROKERS_ACCOUNT, BackendError
from broker.model.units import format_duration
from broker.process import command, ssh
from broker.process.command import Result
from broker.process.environment import inherited

_LONGEST_MESSAGE = 600


class Command(NamedTuple):
    words: Sequence[str]
    variables: Mapping[str, str] = {}
    unset: Sequence[str] = ()  # Environment variables that would change what the command does.
    wrapper: Sequence[str] = ()  # Words that run the command. Messages and `render` leave them out.


class Login:
    def __init__(
        self, destination: Sequence[str] | None, timeout: float, inherits: Sequence[str], user: str | None
    ) -> None:
        self.timeout, self._inherits = timeout, inherits
        self.sudo = ["sudo", "-E", "-u", user] if user else []
        self.host, self.account, self._connection = None, user or BROKERS_ACCOUNT, None
        if destination:
            self.host, self._connection = ssh.host(destination), ssh.Connection(destination)
            self.account = f"{user}@{self.host}" if user else ssh.account(destination)

    async def run(self, call: Command, stdin: bytes = b"") -> Result:
        words = [*self.sudo, *call.wrapper, *call.words]
        if self._connection is None:
            environment = {**inherited(*self._inherits), "LC_MESSAGES": "C", **call.variables}
            for name in call.unset:
                environment.pop(name, None)
            return await command.run(words, timeout=self.timeout, stdin=stdin, environment=environment)
        # The remote account's start-up files may set any variable.
        changes = [*(f"-u{name}" for name in call.unset), *(f"{k}={v}" for k, v in call.variables.items())]
        words = ["env", *changes, *words] if changes else words
        return await self._connection.run(words, timeout=self.timeout, stdin=stdin)

    async def output(self, call: Command, stdin: bytes = b"", ok: Sequence[int] = (0,)) -> str:
        """Standard output. Raises BackendError unless the exit status is among `ok`."""
        result = await self.run(call, stdin)
        if result.status not in ok:
            raise BackendError(self.explain(call, result))
        return result.stdout

    def explain(self, call: Command, result: Result) -> str:
        """What went wrong, with the command's own message if it gave one."""
        lines = (line.strip() for line in (result.stderr.strip() or result.stdout).splitlines())
        message = "; ".join(dict.fromkeys(filter(None, lines)))[-_LONGEST_MESSAGE:]
        name = f"{call.words[0]} on {self.host}" if self.host else call.words[0]
        if result.timed_out:
            what = f"gave no answer within {format_duration(self.timeout)}"
        else:
            what = f"ended with status {result.status}" if result.status else "gave no usable answer"
        return f"{name} {what}: {message}" if message else f"{name} {what}"

    async def close(self) -> None:
        if self._connection:
            await self._connection.close()
