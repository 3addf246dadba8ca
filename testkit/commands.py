"""Running the command and the studio as subprocesses, and the command in this process."""

import io
import json
import logging
import re
import subprocess
import sys
import warnings
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from unittest.mock import patch

from inkfit.cli import main


def build_command(*arguments):
    return [sys.executable, "-m", "inkfit", *map(str, arguments)]


def run_cli(*arguments, status=0, **options):
    """Run `inkfit`, and assert that it exits with `status` and prints no traceback."""
    process = subprocess.run(
        build_command(*arguments), capture_output=True, encoding="utf-8", **options
    )
    assert "Traceback" not in process.stderr, process.stderr
    assert process.returncode == status, process.stderr
    return process


def invoke_cli(*arguments, status=0):
    """`run_cli` in this process, which saves seconds of imports."""
    argv, logger = ["inkfit", *map(str, arguments)], logging.getLogger("inkfit")
    log_level, exit_status = logger.level, 0
    with (
        patch.object(sys, "argv", argv),
        patch.multiple(logger, handlers=[], propagate=False),  # restored, since `main` sets them
        patch("gc.freeze"),
        warnings.catch_warnings(),
        redirect_stdout(io.StringIO()) as stdout,
        redirect_stderr(io.StringIO()) as stderr,
    ):
        try:
            main()
        except SystemExit as error:
            exit_status = error.code
        finally:
            logger.setLevel(log_level)
    assert exit_status == status, stderr.getvalue()
    return subprocess.CompletedProcess(argv, status, stdout.getvalue(), stderr.getvalue())


def parse_json_lines(process):
    return [json.loads(line) for line in process.stdout.splitlines()]


@contextmanager
def run_studio(*arguments):
    """Start a studio process and yield its URL."""
    command = build_command("studio", "--no-browser", "--port", 0, *arguments)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield next(
                match[0] for line in process.stderr if (match := re.search(r"http\S+", line))
            )
        finally:
            process.terminate()
