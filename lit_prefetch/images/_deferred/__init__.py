"""Images of a batch that travel in a smaller form, and become a tensor where the batch is received."""
