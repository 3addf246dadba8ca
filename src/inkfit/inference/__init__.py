"""Model files, run directories and metrics. Nothing here imports torch."""
