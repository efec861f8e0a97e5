"""NIXL's exceptions, and peal's failures as those."""

import contextlib
from collections.abc import Iterator

from .. import errors


class nixlBackendError(Exception):
    """A failure of the transport, or of the machine."""


class nixlInvalidParamError(Exception):
    """A value that the call does not take."""


class nixlMismatchError(Exception):
    """Metadata that no agent of this release made."""


class nixlNotFoundError(Exception):
    """An agent that is not known, or a range that is not registered."""


class nixlNotPostedError(Exception):
    """A transfer that has not been started."""


class nixlNotSupportedError(Exception):
    """An argument that peal cannot honour."""


class nixlRemoteDisconnectError(Exception):
    """The peer has ended, or the link to it has broken."""


class nixlRepostActiveError(Exception):
    """A transfer that is still under way."""


class nixlCancelledError(Exception):
    """Never raised. Engines name it in their handlers."""


class nixlNoTelemetryError(Exception):
    """Never raised, since every transfer has its telemetry. Engines name it in their handlers."""


class nixlNotAllowedError(Exception):
    """Never raised. Engines name it in their handlers."""


class nixlUnknownError(Exception):
    """Never raised. Engines name it in their handlers."""


@contextlib.contextmanager
def translated() -> Iterator[None]:
    try:
        yield
    except (errors.PeerLostError, errors.UnreachableError) as error:
        raise nixlRemoteDisconnectError(str(error)) from error
    except (errors.StaleHandleError, errors.RevokedError) as error:
        raise nixlNotFoundError(str(error)) from error
    except errors.Error as error:
        raise (nixlInvalidParamError if isinstance(error, ValueError) else nixlBackendError)(str(error)) from error
