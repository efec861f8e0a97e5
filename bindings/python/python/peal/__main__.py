"""The `peal` command."""

import signal
import sys

from . import _core

if __name__ == "__main__":
    # The command never comes back to the interpreter to run its handler.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(_core.command(["peal", *sys.argv[1:]]))
