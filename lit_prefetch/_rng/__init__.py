"""Keys, and the random generators of samples, threads and the process."""
