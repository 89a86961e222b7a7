"""Our own loaders. Each batch is a function of a seed and a cursor."""
