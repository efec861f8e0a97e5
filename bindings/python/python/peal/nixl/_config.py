"""An agent's configuration."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass

from ._errors import nixlNotSupportedError


class nixl_thread_sync_t(enum.Enum):
    """Any threads may call an agent at once, which satisfies each of these."""

    NIXL_THREAD_SYNC_NONE = 0
    NIXL_THREAD_SYNC_STRICT = 1
    NIXL_THREAD_SYNC_RW = 2
    NIXL_THREAD_SYNC_DEFAULT = 0


@dataclass
class nixl_agent_config:
    """peal always makes progress on its own and keeps telemetry, and it chooses its paths itself."""

    enable_prog_thread: bool = True
    enable_listen_thread: bool = False
    listen_port: int = 8888
    capture_telemetry: bool = False
    num_threads: int = 0
    """Becomes the setting `proxy_threads`."""
    backends: Sequence[str] = ("UCX",)
    sync_mode: nixl_thread_sync_t | None = None

    def __post_init__(self) -> None:
        if self.enable_listen_thread:
            why = "send the bytes of get_agent_metadata over a channel of your own"
            raise nixlNotSupportedError(f"enable_listen_thread is not supported: {why}")
