"""An agent's metadata, and what another keeps of it."""

import json
from collections.abc import Iterable
from dataclasses import dataclass

from .._connection import Connection
from .._import import Import
from ._descs import Rows, locate
from ._errors import nixlMismatchError

_VERSION = 1

# A type of memory, an address and a length.
Range = tuple[str, int, int]


@dataclass(frozen=True)
class Metadata:
    name: str
    address: bytes
    keys: dict[Range, bytes]

    def to_bytes(self) -> bytes:
        regions = [[*where, key.hex()] for where, key in self.keys.items()]
        return json.dumps(
            {"peal": _VERSION, "name": self.name, "address": self.address.hex(), "regions": regions}
        ).encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Metadata":
        try:
            fields = json.loads(data)
            keys = {(str(kind), int(at), int(size)): bytes.fromhex(key) for kind, at, size, key in fields["regions"]}
            if fields["peal"] == _VERSION and all(0 <= at <= at + size < 1 << 64 for _, at, size in keys):
                return cls(str(fields["name"]), bytes.fromhex(fields["address"]), keys)
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
            pass
        raise nixlMismatchError("the metadata is damaged, or its agent does not use this release of peal.nixl")


def of_type(mem_type: str, ranges: Iterable[Range]) -> list[Range]:
    return [where for where in ranges if where[0] == mem_type]


class Remote:
    """A connected agent. A region is imported when it is first used, since an import keeps its owner's memory busy."""

    def __init__(self, connection: Connection, metadata: Metadata) -> None:
        self.connection, self.metadata = connection, metadata
        self._imports: dict[bytes, Import] = {}

    def has_failed(self) -> bool:
        return self.connection._core.has_failed()

    def update(self, metadata: Metadata) -> None:
        kept = set(metadata.keys.values())
        self.metadata, self._imports = metadata, {key: it for key, it in self._imports.items() if key in kept}

    def locate(self, mem_type: str, rows: Rows) -> tuple[list[Import], Rows]:
        ranges = of_type(mem_type, self.metadata.keys)
        used, located = locate([where[1:] for where in ranges], rows, f"the agent {self.metadata.name!r}")
        keys = [self.metadata.keys[ranges[position]] for position in used]
        for key in keys:
            if key not in self._imports:
                self._imports[key] = self.connection.import_key(key)
        return [self._imports[key] for key in keys], located
