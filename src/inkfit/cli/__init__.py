"""The `inkfit` command."""

import os
import sys

from inkfit.errors import InkfitError
from inkfit.i18n import Message
from inkfit.process import skip_gc_at_exit


def main() -> None:
    """Run a command. Invalid input ends in one message, never a traceback."""
    from inkfit.cli.app import app
    from inkfit.cli.output import configure_streams, print_status

    configure_streams()
    try:
        app()
    except BrokenPipeError:  # as when piped into `head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except InkfitError as error:
        print_status(Message("cli.error", cause=error))
        sys.exit(1)
    except OSError as error:
        code = "cli.file_error" if error.filename else "cli.system_error"
        print_status(Message(code, path=error.filename, cause=error.strerror or error))
        sys.exit(1)
    except MemoryError:
        print_status(Message("cli.out_of_memory"))
        sys.exit(1)
    finally:
        skip_gc_at_exit()
