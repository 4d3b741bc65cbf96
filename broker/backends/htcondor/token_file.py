"""Finds what an editor has left in a token's file, and the gridmanager would send to a CE as the token."""

import codecs
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from broker.backends.htcondor.description import grid_type_of
from broker.backends.protocol import Batch
from broker.model.staging import StagingError

_PATIENCE = 5


def with_token_check(batch: Batch[Any]) -> Batch[Any]:
    """Every CE would refuse such a token, so it is a local fault."""
    token, grid_type = batch.credentials.scitoken_file, grid_type_of(batch.options)
    if not (token and batch.options.behind_ce):
        return batch

    def prepare() -> None:
        _check(token, sent_whole=grid_type == "arc")
        if batch.prepare:
            batch.prepare()

    return replace(batch, prepare=prepare)


@lru_cache(maxsize=64)
def _reader(folder: Path) -> ThreadPoolExecutor:
    """A folder that hangs must not close every entry that shares this one's executable."""
    return ThreadPoolExecutor(1, "token")


def _check(path: Path, *, sent_whole: bool) -> None:
    reading = _reader(path.parent).submit(path.read_bytes)
    try:
        content = reading.result(_PATIENCE)
    except OSError:  # Also a timeout. Whether the file can be read is the credentials' own check.
        reading.cancel()
        return
    if content.startswith(codecs.BOM_UTF8):
        raise StagingError(path, f"{path} begins with a byte order mark, which a CE would get with the token")
    if sent_whole and len(content.split()) > 1:
        raise StagingError(path, f"{path} holds more than the token, and ARC would get all of it")
