"""The command line. Each command is a thin call to a public function, imported only when run."""

import atexit
import gc
import sys

from walkfold.cli.app import app
from walkfold_features.errors import WalkfoldError

INTERRUPT_EXIT_CODE = 130
"""The exit status into which typer turns Ctrl-C."""


def main() -> None:
    # The libraries make a million lasting objects. Searching them for cycles, as they load and
    # again at exit, would take a second.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    try:
        app()
    except (WalkfoldError, OSError) as error:
        print(error, file=sys.stderr)
        sys.exit(1)
    except SystemExit as exit_request:
        if exit_request.code == INTERRUPT_EXIT_CODE:
            print("Interrupted. Repeat the command: finished work is kept.", file=sys.stderr)
        raise
