"""The random generators of samples, threads and the process."""
