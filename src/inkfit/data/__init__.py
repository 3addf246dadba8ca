"""Data sets: loading every supported format into one `Dataset`, profiling and splitting."""
