"""What the engine asks of a back end. A back end only translates: it knows no limit."""

import asyncio
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Generic, TypeVar

from broker.backends.renewal import Renewal
from broker.config.fields import Table
from broker.config.tables import BackendSettings, Credentials, PilotSettings
from broker.model.pilots import Ending, PilotRef, Place, Seen
from broker.model.replies import Accepted, InDoubt, Listing, Refused
from broker.model.staging import Clutter

SettingsT = TypeVar("SettingsT", bound=BackendSettings)
OptionsT = TypeVar("OptionsT", bound=Table)

BROKERS_ACCOUNT = "the broker's own"
NO_SHARED_ACCOUNT = "each pilot's own"  # Pilots cannot see each other, as in containers.
SAME_QUEUE = 'is the same queue as the back end "{}", so each pilot would count twice; keep one'
OUTPUT_BYTES = 16 * 1024  # The end of a pilot's standard output, which has its last report or its result.
RENEWALS_AT_ONCE = 200
CREDENTIAL_VARIABLES = {"scitoken_file": "BEARER_TOKEN_FILE", "proxy_file": "X509_USER_PROXY"}


class BackendError(Exception):
    """A call failed or timed out. The text is for an operator and holds no secret."""


@dataclass(frozen=True, slots=True)
class Batch(Generic[OptionsT]):
    """Identical pilots, submitted in one call.

    Each runs `executable` with `pilot.arguments`. It finds `files` under their base names in
    `$PILOT_FILES`, or in its starting directory where that is unset, and its own job id in
    `$PILOT_JOB_ID`. Files and credentials are secrets: they travel as files, readable by it alone.
    """

    id: str  # 16 lower-case hexadecimal digits.
    place: Place
    count: int
    executable: Path
    pilot: PilotSettings
    options: OptionsT
    credentials: Credentials = field(default_factory=Credentials)
    files: tuple[Path, ...] = ()
    held: bool = False  # Submit on hold, so that nothing runs.
    # Those of `executable` and `files` that the broker writes. They exist by the time of `submit`.
    generated: Mapping[Path, bytes] = field(default_factory=dict)
    # For HTCondor, where the broker replaces another factory: job attributes that override the usual tags,
    # and a blocking call that the engine makes before the submission. It may raise StagingError.
    tags: Mapping[str, str] = field(default_factory=dict)
    prepare: Callable[[], None] | None = None
    # The daemon's state and every secret, for a back end that can hide them from pilots on this machine.
    private_paths: tuple[Path, ...] = ()

    @property
    def credential_files(self) -> dict[str, Path]:
        """Those that a pilot gets, by key. A glidein needs none, and its payloads could read them."""
        return {} if self.pilot.glidein else {key: path for key, path in self.credentials if path}


@dataclass(frozen=True, slots=True)
class Logs:
    stdout: str = ""
    stderr: str = ""


@dataclass(frozen=True, slots=True)
class Finding:
    """The result of one test by `check --live`."""

    subject: str
    problem: str | None = None
    fix: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class SiteLimit(Finding):
    """The batches at these places share a limit. `problem` and `fix` apply if `max_total` allows more."""

    max_pilots: int
    places: tuple[Place, ...]


class Backend(ABC, Generic[SettingsT, OptionsT]):
    """One queue. The constructor does no I/O, and `list` writes nothing.

    `list`, `follow` and `outcomes` are called one at a time, and so is `submit`; others may overlap.
    No call blocks the event loop or outlasts `settings.timeout` by much, and a cancelled call leaves no
    process behind. All but `submit` raise BackendError when they fail.
    """

    Settings: ClassVar[type[BackendSettings]] = BackendSettings  # `[backends.X]`
    Options: ClassVar[type[Table]] = Table  # The entry's table that is named after the type.
    # Its running pilots see no renewed file, so glideins get a key, and tokens from their collector.
    renews_through_collector: ClassVar[bool] = False
    # What `check --live` advises when a listing fails. `{user}` is the account that runs the check.
    LISTING_FIX: ClassVar[str] = "check [backends.{name}], and that {user} can list that queue"
    # The lines that `init` adds to `[backends.X]` and to the first entry.
    STARTER_SETTINGS: ClassVar[Sequence[str]] = ()
    STARTER_OPTIONS: ClassVar[Sequence[str]] = ()

    def __init__(self, name: str, settings: SettingsT, broker_name: str, state_dir: Path) -> None:
        self.name = name
        self.settings = settings
        self.broker_name = broker_name
        self.state_dir = state_dir

    @property
    def queue(self) -> str:
        """Equal for two back ends of one type that would list the same pilots."""
        return self.name

    @property
    def max_batch(self) -> int:
        """The most pilots that one `submit` takes. It is read only after a listing."""
        return 1000

    @property
    def secret_files(self) -> Sequence[Path]:
        """Those that it logs in with. Pilots on this machine are kept from them."""
        return ()

    def log_dir(self, batch: str) -> Path:
        """Where a batch's output belongs. It exists by the time of `submit`; the broker deletes it."""
        return self.state_dir / "logs" / batch

    def problems(self, batch: Batch[OptionsT]) -> Sequence[str]:
        """What this back end could not send as written. No I/O."""
        return ["an argument cannot hold a NUL character"] if "\0" in "".join(batch.pilot.arguments) else []

    def local_files(self, batch: Batch[OptionsT]) -> Mapping[Path, int]:
        """The files of this machine that `submit` needs, each with its mode for `os.access`. No I/O.

        The broker tries them first, so that no site is blamed for one. `os.F_OK` is for a file that
        a server opens: it may be in a folder that is closed to the broker.
        """
        return dict.fromkeys((batch.executable, *batch.files), os.R_OK)

    def sends_with_token(self, options: OptionsT, clutter: Clutter) -> bool:
        """Whether a gateway would get this part of a token's file as if it were the token. No I/O."""
        return False

    def hosts(self, options: OptionsT) -> Sequence[str]:
        """The host names that pilots go through, by which operators select entries."""
        return ()

    @classmethod
    def audience(cls, options: OptionsT) -> str | None:
        """The `aud` that the gateway expects in a token. With None, `credentials.oauth` gives no token."""
        return None

    def account(self, options: OptionsT) -> str | None:
        """The account that these pilots run under, whoever their client is. Equal texts mean one account.

        None where a site chooses the account by the pilot's credential.
        """
        return f"that of the back end {self.name}"

    def renews(self, options: OptionsT) -> bool:
        """Whether a pilot that starts after `renew` has returned finds fresh tokens and proxies. No I/O.

        Where it would not, no glidein is sent with a token that may expire in the queue.
        """
        return False

    @abstractmethod
    def render(self, batch: Batch[OptionsT]) -> Mapping[str, object]:
        """What `submit` would send, as `{"submit": {...}}` or `{"command": [...]}`. No I/O."""

    @abstractmethod
    async def list(self, *, everything: bool) -> Listing:
        """The live jobs of our account that carry the broker's name. Never a part of them.

        Unless `everything` is asked for, the previous listing was received, so differences will do.
        """

    @abstractmethod
    async def submit(self, batch: Batch[OptionsT]) -> Accepted | Refused | InDoubt: ...

    @abstractmethod
    async def remove(self, pilots: Sequence[PilotRef], *, spare_started: bool, force: bool = False) -> None:
        """Only the next listing shows which pilots have gone.

        With `spare_started`, the removal itself carries the condition. With `force`, the queue forgets
        the pilots without waiting for their site.
        """

    @abstractmethod
    async def release(self, pilots: Sequence[PilotRef]) -> None: ...

    async def follow(self, pilots: Mapping[PilotRef, Seen]) -> Sequence[Seen]:
        """Of the pilots that a full listing lacks, those that the site may have moved out of its sight.

        They come as last seen, and those that are returned join the listing. An error fails the listing.
        """
        return ()

    async def outcomes(self, pilots: Sequence[PilotRef]) -> Mapping[PilotRef, Ending]:
        """How pilots that the last listing lacks have ended. One without a final record is left out."""
        return {}

    async def cpu_times(self, endings: Mapping[PilotRef, Ending]) -> Mapping[PilotRef, float | None]:
        """For endings that were provisional. Leave out a figure that is still to come; None means never."""
        return dict.fromkeys(endings)

    async def logs(self, pilot: PilotRef) -> Logs:
        """The end of a pilot's output, as far as it has come back."""
        return Logs()

    async def outputs(self, pilots: Sequence[PilotRef]) -> Mapping[PilotRef, str]:
        """The last OUTPUT_BYTES of ended pilots' standard output. Override it where `logs` costs a call."""
        found = {}
        with suppress(TimeoutError):
            async with asyncio.timeout(self.settings.timeout):
                for pilot in pilots:
                    if stdout := (await self.logs(pilot)).stdout:
                        found[pilot] = stdout[-OUTPUT_BYTES:]
        return found

    async def renew(self, renewals: Mapping[str, Renewal]) -> None:
        """Show each live batch's copies of `files` and credentials to its `Renewal`, and replace them.

        A pilot must find the old copy or the new one, whole. Leave nothing behind for a batch that has been
        cleaned up. It gets up to RENEWALS_AT_ONCE batches by id, and after an error gets them again.
        """
        return

    async def delete_finished(self, spared: Container[str]) -> None:
        """For a queue that keeps finished jobs until they are deleted. It follows each listing.

        The endings of those in the last listing have been stored, except for the job ids in `spared`.
        """
        return

    async def clean_up(self, batches: Sequence[str]) -> None:
        """Delete what was staged for batches whose pilots have all gone. A batch may be named twice."""
        return

    async def diagnose(self, batches: Sequence[Batch[OptionsT]]) -> Sequence[Finding]:
        """Test what these batches depend on, beyond a listing, without submitting anything."""
        return ()

    async def close(self) -> None:
        """End helper processes at once. Pilots stay."""
        return
