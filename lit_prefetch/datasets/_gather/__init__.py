"""Read a whole batch with one indexing operation for each column."""
