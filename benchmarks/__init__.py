"""Benchmarks and the soak test. Run them from the project's root: `make bench`, `make soak`."""
