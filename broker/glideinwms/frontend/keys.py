"""The factory's RSA key, and the symmetric keys that Frontends encrypt with it."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.padding import PKCS7

from broker.glideinwms import workdir

_FILE, _PREVIOUS_FILE = "rsa.key", "rsa.key.bak"
_PASSPHRASE = b"default"  # Fixed in GlideinWMS; the file's mode is what guards the key.
_KEY_CODE = re.compile(rb"c[iy]pher:aes_256_cbc,key:([0-9a-fA-F]{64}),iv:([0-9a-fA-F]{32})")


@dataclass(frozen=True, slots=True)
class SessionKey:
    """The symmetric key that a Frontend's group makes for each of its cycles."""

    key: bytes = field(repr=False)
    iv: bytes = field(repr=False)

    def decrypt(self, hexadecimal: str) -> bytes:
        """Raises ValueError."""
        decryptor = Cipher(algorithms.AES(self.key), modes.CBC(self.iv)).decryptor()
        unpadder = PKCS7(128).unpadder()
        padded = decryptor.update(bytes.fromhex(hexadecimal)) + decryptor.finalize()
        return unpadder.update(padded) + unpadder.finalize()


class Key:
    def __init__(self, private: rsa.RSAPrivateKey) -> None:
        self._private = private
        self.public = private.public_key().public_bytes(
            serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
        )
        self.id = hashlib.md5(b"RSA " + self.public, usedforsecurity=False).hexdigest()

    def session(self, key_code: str) -> SessionKey:
        """3.11 pads with SHA-256, and 3.10 with SHA-1. Raises ValueError."""
        for digest in (hashes.SHA256(), hashes.SHA1()):
            with suppress(ValueError):
                oaep = padding.OAEP(padding.MGF1(digest), digest, None)
                if match := _KEY_CODE.fullmatch(self._private.decrypt(bytes.fromhex(key_code), oaep)):
                    return SessionKey(bytes.fromhex(match[1].decode()), bytes.fromhex(match[2].decode()))
        raise ValueError("not a key code")


def keys_in(work_dir: Path, create: bool) -> Iterator[Key]:
    """The current key, then the previous one. Sharing the factory's key keeps requests valid in a switch."""
    current, previous = work_dir / _FILE, work_dir / _PREVIOUS_FILE
    if create and not current.exists():
        pem = rsa.generate_private_key(65537, 2048).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.TraditionalOpenSSL,
            serialization.BestAvailableEncryption(_PASSPHRASE),
        )
        workdir.write(current, pem, 0o600)
    try:
        yield _parse(workdir.read(current))
    except (ValueError, TypeError):
        raise ValueError(f"{current} is not a factory's RSA key; delete it to have a new one made") from None
    with suppress(OSError, ValueError, TypeError):
        yield _parse(workdir.read(previous))


@lru_cache(maxsize=4)
def _parse(pem: bytes) -> Key:
    private = serialization.load_pem_private_key(pem, _PASSPHRASE)
    if not isinstance(private, rsa.RSAPrivateKey):
        raise TypeError("not an RSA key")
    return Key(private)
