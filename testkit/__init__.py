"""Generated inputs and process helpers that the tests and the benchmarks share."""
