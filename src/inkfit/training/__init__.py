"""Training. Planning a run needs no torch, so it can overlap with importing torch."""

from inkfit.errors import TrainingError


def require_torch() -> None:
    """Import torch, or raise an error that says how to install it."""
    try:
        import torch  # noqa: F401
    except (ImportError, OSError) as error:  # OSError: one of its shared libraries failed to load
        raise TrainingError("training.torch_missing", cause=str(error)) from error
