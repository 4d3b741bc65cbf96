"""Which copy a credential may replace, and how that is done in a cluster's work_dir."""

import secrets
from datetime import UTC, datetime
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding

from broker.backends import BackendError, Batch, Renewal, Table
from broker.backends.cluster.login import Login
from broker.backends.cluster.work_dir import WorkDir
from broker.config.tables import Credentials, PilotSettings
from tests.backends.commands import wrap
from tests.backends.contract import PLACE
from tests.backends.tokens import replace_file, token

OLD, FRESH = token(exp=1), token(exp=2000)


def proxy(owner, serial):
    """A proxy's certificate, and the one that it was made from."""
    key, now = Ed25519PrivateKey.generate(), datetime.now(UTC)
    info = x509.UnrecognizedExtension(x509.ObjectIdentifier("1.3.6.1.5.5.7.1.14"), b"0\0")

    def builder(issuer, subject):
        names = map(x509.Name.from_rfc4514_string, (issuer, subject))
        return x509.CertificateBuilder(*names, key.public_key(), serial, now, now)

    own = builder(f"CN={owner}", f"CN={serial},CN={owner}").add_extension(info, critical=True)
    chain = own, builder("CN=authority", f"CN={owner}")
    return b"".join(each.sign(key, None).public_bytes(Encoding.PEM) for each in chain)


@pytest.mark.parametrize(
    ("copy", "fresh", "replaced"),
    [
        pytest.param(OLD, FRESH, True, id="the same holder"),
        pytest.param(
            b"\xef\xbb\xbf# astro\r\n " + OLD.replace(b"\n", b"\r\n"), FRESH, True, id="from Windows"
        ),
        pytest.param(FRESH, FRESH, False, id="unchanged"),
        pytest.param(OLD, token("bio"), False, id="another subject"),
        pytest.param(OLD, token(issuer="cm.bio.example.org"), False, id="another pool"),
        pytest.param(OLD, FRESH + token("bio"), False, id="with another's beside it"),
        pytest.param(OLD, FRESH[:20], False, id="half written"),
        pytest.param(b"opaque", b"other", False, id="nobody's"),
        pytest.param(b"#!/bin/sh\necho " + OLD + b"exit\n", FRESH, False, id="a script"),
        pytest.param(proxy("astro", 1), proxy("astro", 2), True, id="a proxy"),
        pytest.param(proxy("astro", 1), proxy("bio", 1), False, id="another's proxy"),
        pytest.param(proxy("astro", 1), FRESH, False, id="a token for a proxy"),
    ],
)
def test_a_copy_is_replaced_only_by_its_holders_credential(copy, fresh, replaced):
    assert Renewal([fresh]).replacement(copy) == (fresh if replaced else None)


class Cluster:
    def __init__(self, scratch, login):
        self.scratch, self.login = scratch, login
        self.path = scratch / "it's files" / "work"
        self.work_dir = WorkDir(str(self.path), login, scratch / "state")

    async def stage(self):
        file = replace_file(self.scratch / "pool token", OLD)
        pilot, credentials = PilotSettings(executable=Path("/bin/true")), Credentials(scitoken_file=file)
        batch = Batch(secrets.token_hex(8), PLACE, 1, pilot.executable, pilot, Table(), credentials, (file,))
        await self.work_dir.stage(batch)
        return batch.id

    async def renew(self, *batches):
        await self.work_dir.renew({batch: Renewal([FRESH]) for batch in batches})

    def copies(self, batch):
        return [self.path / batch / name for name in ("files/pool token", "scitoken_file")]

    def contents(self, batch):
        return {path.read_bytes() for path in self.copies(batch)}


@pytest.fixture
def cluster(scratch):
    return Cluster(scratch, Login(None, 60, (), None))


@pytest.fixture
def commands(scratch, monkeypatch):
    (scratch / "bin").mkdir()
    monkeypatch.setenv("PATH", str(scratch / "bin"), prepend=":")
    return scratch / "bin"


async def test_copies_are_replaced_by_a_rename_and_stay_private(cluster):
    batch = await cluster.stage()
    before = set(cluster.path.rglob("*"))
    with cluster.copies(batch)[0].open("rb") as being_read:
        await cluster.renew(batch)
        assert being_read.read() == OLD
    assert cluster.contents(batch) == {FRESH}
    assert {path.stat().st_mode & 0o777 for path in cluster.copies(batch)} == {0o600}
    assert set(cluster.path.rglob("*")) == before


async def test_what_a_pilot_leaves_in_its_folder_leads_to_no_write_elsewhere(cluster):
    batch, other = await cluster.stage(), replace_file(cluster.scratch / "other", OLD)
    folder = cluster.path / batch
    (folder / "link").symlink_to(other)
    (folder / "away").symlink_to(cluster.scratch)
    (folder / f"scitoken_file.renewal-{len(FRESH)}").symlink_to(other)
    headings = (f"\n==> {folder}/{path}/other <==\n".encode() for path in ("../../..", "away"))
    (folder / "notes").write_bytes(b"".join(heading + OLD for heading in headings))
    await cluster.renew(batch)
    assert (cluster.contents(batch), other.read_bytes()) == ({FRESH}, OLD)


async def test_a_batch_that_has_gone_is_not_made_again_and_holds_up_no_other(cluster):
    gone, batch = await cluster.stage(), await cluster.stage()
    await cluster.work_dir.delete([gone])
    with pytest.raises(BackendError, match=gone):
        await cluster.renew(gone, batch)
    assert [path.name for path in cluster.path.iterdir()] == [batch]
    assert cluster.contents(batch) == {FRESH}


async def test_a_full_disk_leaves_the_old_copies_whole(cluster, commands):
    batch = await cluster.stage()
    wrap(commands, "tar", "trap '' XFSZ; prlimit --pid $$ --fsize=20; real \"$@\"")
    with pytest.raises(BackendError, match="tar ended with status 2"):
        await cluster.renew(batch)
    assert cluster.contents(batch) == {OLD}
    wrap(commands, "tar", 'real "$@"')
    await cluster.renew(batch)
    assert cluster.contents(batch) == {FRESH}


async def test_an_error_quotes_no_token(cluster, commands):
    batch = await cluster.stage()
    wrap(commands, "find", 'real "$@"; exit 124')
    with pytest.raises(BackendError) as caught:
        await cluster.renew(batch)
    assert str(caught.value) == "find gave no answer within 1m"


async def test_through_a_key_that_is_held_to_the_documented_commands_three_calls_renew_all(
    sshd, as_pilot, scratch, request
):
    page = (request.config.rootpath / "docs" / "ssh.md").read_text()
    (sshd.bin / "gate").write_text(page.partition("```python\n")[2].partition("```")[0])
    sshd.login(f"echo Welcome; echo >>{scratch}/calls", then=f"exec python3 {sshd.bin}/gate")
    cluster = Cluster(scratch, Login(sshd.ssh, 60, (), None))
    try:
        batches = [await cluster.stage() for _ in range(4)]
        (scratch / "calls").unlink()
        await cluster.renew(*batches)
    finally:
        await cluster.login.close()
    assert [cluster.contents(batch) for batch in batches] == [{FRESH}] * 4
    assert (scratch / "calls").read_text() == "\n" * 3
