"""The `evalsinks` command."""

import gc
import sys


def main() -> None:
    """For a process of its own. `app.run` is the same command, for any process."""
    # Importing makes much to look through and no garbage, and the system frees everything at the end.
    gc.disable()
    from evalsinks_service.cli import app, output

    def loaded() -> None:
        gc.freeze()
        gc.enable()

    output.prepare_streams()
    status = app.run(sys.argv[1:], loaded)
    gc.freeze()
    sys.exit(status)
