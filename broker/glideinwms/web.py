"""Whether the web server gives pilots what is in the staging area."""

import asyncio
import os
from collections.abc import Sequence
from pathlib import Path

from broker.config.glideinwms import Factory
from broker.glideinwms import main_files
from broker.model.staging import blamed_on
from broker.process.http import HttpError, call

_TIMEOUT = 10
_LARGEST = 16 * 1024**2


async def unserved(factory: Factory, more: Sequence[Path] = ()) -> str | None:
    """What is wrong with the first file that a pilot downloads, or with one of these.

    Raises StagingError if one cannot be read here.
    """
    expected = await asyncio.to_thread(_read, factory, more)
    for path, content in expected.items():
        url = f"{factory.stage_url}/{os.path.relpath(path, factory.stage_dir)}"
        try:
            reply = await call("GET", url, timeout=_TIMEOUT, limit=_LARGEST, follow_redirects=True)
        except HttpError as error:
            return f"{url} cannot be fetched: {error}"
        if reply.status != 200:
            return f"{url} gives status {reply.status}"
        if reply.body != content:
            return f"{url} differs from {path}"
    return None


def _read(factory: Factory, more: Sequence[Path]) -> dict[Path, bytes]:
    contents = {}
    for path in (factory.stage_dir / main_files.signature_of(factory).description, *more):
        with blamed_on(path, "cannot be read"):
            contents[path] = path.read_bytes()
    return contents
