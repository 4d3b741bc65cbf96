"""The keys of `[backends.X]` that every command-line batch system has."""

from pathlib import PurePosixPath

from pydantic import ValidationInfo, field_validator

from broker.config.fields import Duration, IncludedText, Items
from broker.config.tables import BackendSettings
from broker.process import ssh as openssh


class ClusterSettings(BackendSettings):
    settle: Duration = 360.0  # A request can arrive five minutes after its command was killed.
    ssh: Items[str] | None = None
    work_dir: str | None = None  # Over SSH, a relative path starts in the remote account's home.

    @field_validator("ssh", mode="before")
    @classmethod
    def _as_list(cls, ssh: object) -> object:
        return [ssh] if isinstance(ssh, str) else ssh

    @field_validator("ssh")
    @classmethod
    def _leads_to_a_host(cls, ssh: tuple[str, ...] | None) -> tuple[str, ...] | None:
        if ssh is not None:
            openssh.host(ssh)
        return ssh

    @field_validator("work_dir", mode="before")
    @classmethod
    def _resolved(cls, text: object, info: ValidationInfo) -> object:
        if not isinstance(text, str) or "ssh" not in info.data:
            return text
        remote = info.data["ssh"] is not None
        path = text.removeprefix("~/") if remote else text
        if path.startswith("~") or "$" in path:
            raise ValueError("no shell expands this: write the whole path")
        if not remote and path and info.context:
            path = str((text.folder if isinstance(text, IncludedText) else info.context["folder"]) / path)
        # Slurm and LSF read % and \ in a file's name as patterns.
        if not path or not path.isprintable() or path.startswith("-") or {"%", "\\"} & set(path):
            raise ValueError("is not a path that a batch system takes: avoid %, \\ and a leading -")
        return str(PurePosixPath(path))
