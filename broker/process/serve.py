"""The child's side of a `Worker`. It imports little, since every worker pays for it in memory."""

import gc
import os
import pickle
import pkgutil
import struct
from collections.abc import Generator, Iterator
from enum import Enum, auto
from typing import Any, BinaryIO

HEADER = struct.Struct("!Q")  # The size of the pickle that follows.


class Reply(Enum):
    RESULT = auto()
    ERROR = auto()
    PART = auto()  # One list from a generator.
    END = auto()


def frame(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return HEADER.pack(len(body)) + body


def _messages(stream: BinaryIO) -> Iterator[Any]:
    while header := stream.read(HEADER.size):
        yield pickle.loads(stream.read(*HEADER.unpack(header)))


def serve() -> None:
    """Answer calls until the parent hangs up. Standard input is a socket, and carries both directions."""
    os.environ.pop("PYTHONPATH", None)  # It would break another Python, such as a pilot's under `getenv`.
    gc.set_threshold(50_000, 20, 100)  # A large answer is many objects and no cycles.
    with open(0, "rb") as incoming, open(0, "wb", closefd=False) as outgoing:

        def send(kind: Reply, value: object = None) -> None:
            outgoing.write(frame((kind, value)))
            outgoing.flush()

        messages = _messages(incoming)
        target, settings = next(messages)
        served = None
        for method, arguments in messages:
            try:
                if served is None:
                    served = pkgutil.resolve_name(target)(*settings)
                result = getattr(served, method)(*arguments)
                if isinstance(result, Generator):
                    for part in result:
                        send(Reply.PART, part)
                    send(Reply.END)
                else:
                    send(Reply.RESULT, result)
            except Exception as error:
                send(Reply.ERROR, str(error).strip() or type(error).__name__)
