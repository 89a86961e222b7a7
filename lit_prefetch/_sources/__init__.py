"""Batch sources: each gives the batches of one kind of loader, in order, with the state that follows each."""
