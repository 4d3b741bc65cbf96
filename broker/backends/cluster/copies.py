"""Replaces the tokens and proxies in batches' folders, with three commands for all of them.

Keys and sudoers rules may allow only the programs that staging needs, so `find` starts the others.
"""

import io
import re
import tarfile
from collections.abc import Mapping

from broker.backends.cluster.login import Command, Login
from broker.backends.protocol import BackendError
from broker.backends.renewal import LARGEST_COPY, Renewal

_DRAFT = ".renewal-"
_NOT_COPIES = ("-type", "d", "(", "-name", "bin", "-o", "-name", "logs", "-o", "-name", "run", ")", "-prune")
_RENAME = f's=0; for draft; do mv -f "$draft" "${{draft%{_DRAFT}*}}" || s=1; done; exit $s'


async def renew_copies(login: Login, renewals: Mapping[str, Renewal]) -> None:
    """`renewals` are by folder. One that is missing or full does not hold up the others."""
    problems = []

    async def run(words: list[str], stdin: bytes = b"") -> str:
        result = await login.run(Command(words), stdin)
        if result.status:
            problem = login.explain(Command(words), result._replace(stdout=""))  # The output has secrets.
            if result.status not in (1, 2):  # With those, find and tar have done what they could.
                raise BackendError(problem)
            problems.append(problem)
        return result.stdout

    small = ["-type", "f", "-size", f"-{LARGEST_COPY}c", "-not", "-name", f"*{_DRAFT}*"]
    show = ["-exec", "tail", "-v", "-c", str(LARGEST_COPY), "{}", "+"]
    text = await run(
        ["find", *renewals, "-mindepth", "1", "-maxdepth", "2", *_NOT_COPIES, "-o", *small, *show]
    )
    # A pilot's file can imitate a heading, so no name may lead out of its folder.
    heading = rf"(?:^|\n)==> ({'|'.join(map(re.escape, renewals))})((?:/files)?/[^/\n]+) <==\n"
    _, *parts = re.split(heading, text)
    drafts = {
        f"{folder}{name}{_DRAFT}{len(fresh)}": fresh
        for folder, name, copy in zip(parts[::3], parts[1::3], parts[2::3], strict=True)
        if (fresh := renewals[folder].replacement(copy.encode()))
    }
    if drafts:
        await run(["tar", "-x", "-m", "-o", "-p", "-P", "-f", "-"], _archive(drafts))
        # A full disk leaves a short draft, which must not replace a good copy.
        tests = [("-o", "-name", f"*{_DRAFT}{n}", "-size", f"{n}c") for n in set(map(len, drafts.values()))]
        whole = ["(", "-false", *(word for test in tests for word in test), ")"]
        await run(["find", *drafts, *whole, "-exec", "sh", "-c", _RENAME, "sh", "{}", "+"])
    if problems:
        raise BackendError(problems[0])


def _archive(files: Mapping[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.GNU_FORMAT) as archive:
        for path, content in files.items():
            member = tarfile.TarInfo(path)
            member.size, member.mode = len(content), 0o600
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()
