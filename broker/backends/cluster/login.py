"""Where a cluster's commands run: here or over SSH, as the broker's account or through sudo."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from broker.backends.protocol import BROKERS_ACCOUNT, BackendError
from broker.model.units import format_duration
from broker.process import command, ssh
from broker.process.command import Result
from broker.process.environment import inherited

BATCH_COMMANDS = (
    *("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_SACK_SOCKET", "SLURM_UMASK"),
    *("LSF_*", "LSB_*", "EGO_*", "KRB5*"),
)
_MOST_WORDS = 600  # Characters of a command's complaint.


class Command(NamedTuple):
    words: Sequence[str]
    variables: Mapping[str, str] = {}
    without: Sequence[str] = ()  # Variables that would change its meaning.


class Login:
    def __init__(
        self, destination: Sequence[str] | None, timeout: float, sudo_user: str | None = None
    ) -> None:
        self.timeout = timeout
        self.host = ssh.host(destination) if destination else None
        self.account = _account(destination, sudo_user)
        self._connection = ssh.Connection(destination) if destination else None
        self._sudo = ["sudo", "-E", "-u", sudo_user] if sudo_user else []

    def spelled(self, words: Sequence[str]) -> list[str]:
        return [*self._sudo, *words]

    async def run(self, call: Command, stdin: bytes = b"") -> Result:
        words = self.spelled(call.words)
        if self._connection is None:
            environment = {**inherited(*BATCH_COMMANDS), "LC_MESSAGES": "C", **call.variables}
            for name in call.without:
                environment.pop(name, None)
            return await command.run(words, timeout=self.timeout, stdin=stdin, environment=environment)
        # The far account's start-up files may set any of them.
        changes = [*(f"-u{name}" for name in call.without), *(f"{k}={v}" for k, v in call.variables.items())]
        words = ["env", *changes, *words] if changes else words
        return await self._connection.run(words, timeout=self.timeout, stdin=stdin)

    async def output(self, call: Command, stdin: bytes = b"", fine: Sequence[int] = (0,)) -> str:
        """Raises BackendError unless its exit status is fine."""
        result = await self.run(call, stdin)
        if result.status not in fine:
            raise BackendError(self.explain(call, result))
        return result.stdout

    def explain(self, call: Command, result: Result) -> str:
        """What went wrong, in the command's own words where it has any."""
        lines = (line.strip() for line in (result.stderr.strip() or result.stdout).splitlines())
        words = "; ".join(dict.fromkeys(filter(None, lines)))[-_MOST_WORDS:]
        name = f"{call.words[0]} on {self.host}" if self.host else call.words[0]
        if result.timed_out:
            what = f"gave no answer within {format_duration(self.timeout)}"
        else:
            what = f"ended with status {result.status}" if result.status else "gave no usable answer"
        return f"{name} {what}: {words}" if words else f"{name} {what}"

    async def close(self) -> None:
        if self._connection:
            await self._connection.close()


def _account(destination: Sequence[str] | None, sudo_user: str | None) -> str:
    if destination is None:
        return sudo_user or BROKERS_ACCOUNT
    return f"{sudo_user}@{ssh.host(destination)}" if sudo_user else ssh.account(destination)
