"""The public functions. `inkfit` exports them, and imports each on first use."""
