"""Routing ids on the data socket. ZeroMQ lets a peer choose its own, so each carries a secret."""

import hashlib
import secrets
from functools import lru_cache

_SECRET_BYTES = 12
_LONGEST = 64


class Tokens:
    """Turns the coordinator's ids, a letter and a number, into ids of the same form that nobody can guess.

    No two daemons agree on them, so an iterator that outlives its daemon cannot take a new job's deliveries.
    """

    def __init__(self) -> None:
        self._key = secrets.token_bytes(32)
        self.seal = lru_cache(4096)(self._seal)
        self._checked = lru_cache(4096)(self._check)

    def _seal(self, plain: bytes) -> bytes:
        secret = hashlib.blake2b(plain, key=self._key, digest_size=_SECRET_BYTES).digest()
        return b"%b%d" % (plain[:1], int(plain[1:]) << 8 * _SECRET_BYTES | int.from_bytes(secret, "little"))

    def unseal(self, sealed: bytes) -> bytes | None:
        return self._checked(sealed) if len(sealed) <= _LONGEST and sealed[1:].isdigit() else None

    def _check(self, sealed: bytes) -> bytes | None:
        plain = b"%b%d" % (sealed[:1], int(sealed[1:]) >> 8 * _SECRET_BYTES)
        return plain if secrets.compare_digest(self.seal(plain), sealed) else None
