"""Encrypts a renewed pool token for one batch, so that it can wait in a collector that others read.

The batch takes its key along beside its first token, so whoever can read the key could read that token too.
"""

import base64
import hashlib
import os
import secrets
from pathlib import Path

from broker.backends.renewal import Renewal, tokens_in
from broker.model.staging import blamed_on

KEY_FILE = "glidein-renewal.key"  # Also in script/token.sh.


def write_key(folder: Path, batch: str, token_file: Path) -> None:
    """The first line is the passphrase. The others say whose token the batch has, to `Renewal` too."""
    with blamed_on(token_file, "cannot be read"):
        lines = [f"# {batch} {secrets.token_hex(32)}", *_unsigned(token_file.read_bytes())]
    with blamed_on(folder.parent, "cannot be written"):
        (folder / KEY_FILE).touch(0o600)
        (folder / KEY_FILE).write_text("\n".join([*lines, ""]), encoding="utf-8")


def seal(folder: Path, renewal: Renewal) -> str | None:
    """None for a batch that has no key here, has the present token, or had another holder's."""
    try:
        key = (folder / KEY_FILE).read_bytes()
    except FileNotFoundError:
        return None
    fresh = renewal.replacement(key)
    if fresh is None or _unsigned(fresh) == tokens_in(key):
        return None
    text = _encrypt("\n".join(tokens_in(fresh)).encode(), key.partition(b"\n")[0])
    # `openssl enc` authenticates nothing, and `openssl dgst` takes an HMAC's key only as an argument.
    return f"{hashlib.sha256(text + key).hexdigest()}:{text.decode()}"


def _unsigned(content: bytes) -> list[str]:
    return [token.rpartition(".")[0] for token in tokens_in(content)]


def _encrypt(plain: bytes, passphrase: bytes) -> bytes:
    """As `openssl enc -aes-256-ctr -pbkdf2 -iter 1 -md sha256 -a -A` does. The passphrase is random."""
    from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes  # Slow to load.

    salt = os.urandom(8)
    derived = hashlib.pbkdf2_hmac("sha256", passphrase, salt, 1, 48)
    cipher = Cipher(algorithms.AES(derived[:32]), modes.CTR(derived[32:])).encryptor()
    return base64.b64encode(b"Salted__" + salt + cipher.update(plain) + cipher.finalize())
