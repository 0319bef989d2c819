"""The checksum in a state, by which one that was damaged or edited is refused."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

FIELD = "checksum"


def checksum_of(state: Mapping[str, Any]) -> str:
    """Digest every field but the checksum. The order of keys, and a trip through JSON, make no difference."""
    # JSON turns keys that are numbers into strings, which sort differently.
    plain = json.loads(json.dumps({name: value for name, value in state.items() if name != FIELD}))
    return hashlib.sha256(json.dumps(plain, sort_keys=True, separators=(",", ":")).encode()).hexdigest()[:16]
