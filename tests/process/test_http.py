import asyncio
import gzip
from contextlib import asynccontextmanager

import pytest

from broker.process.http import HttpError, call
from tests.daemon import free_port

OK = b"HTTP/1.1 200 OK\r\n"
PACKED = gzip.compress(b"0" * 10**7)


@asynccontextmanager
async def answering(answer):
    """A server's address. Without an answer, it waits until the caller hangs up."""

    async def serve(reader, writer):
        await (reader.readuntil(b"\r\n\r\n") if answer else reader.read())
        writer.write(answer)
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1") as server:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/"


async def test_a_redirect_is_an_answer_and_is_not_followed():
    async with answering(b"HTTP/1.1 307 Moved\r\nLocation: /other\r\n\r\nthere") as url:
        assert await call("POST", url, timeout=60, limit=5) == (307, b"there")


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        pytest.param(b"", "did not answer within", id="silent"),
        pytest.param(OK + b"\r\n" + b"secret" * 200, "longer than 1,000 bytes", id="long"),
        pytest.param(OK + b"Content-Encoding: gzip\r\n\r\n" + PACKED, "longer than 1,000 bytes", id="packed"),
        pytest.param(OK + b"Content-Length: 99\r\n\r\nsecret", "broke off", id="cut"),
        pytest.param(b"secret\r\n\r\n", "is not HTTP", id="other protocol"),
    ],
)
async def test_a_bad_answer_is_named_and_not_quoted(answer, said):
    async with answering(answer) as url:
        with pytest.raises(HttpError, match=said) as caught:
            await call("GET", url, timeout=60 if answer else 0.1, limit=1000)
    assert "secret" not in str(caught.value)


async def test_a_host_name_that_cannot_be_looked_up_is_an_error_like_any_other():
    with pytest.raises(HttpError):
        await call("GET", "http://localhost..localhost/", timeout=60, limit=1)


async def test_a_refused_connection_is_called_that():
    with pytest.raises(HttpError, match=r"^Cannot connect to 127.0.0.1:\d+: Connection refused$"):
        await call("GET", f"http://127.0.0.1:{free_port()}/", timeout=60, limit=1)
