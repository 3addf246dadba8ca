"""Benchmarks of inkfit against its baselines. See `python -m benchmarks --help`."""

import inkfit  # noqa: F401  # disables telemetry before a module here imports onnxruntime
