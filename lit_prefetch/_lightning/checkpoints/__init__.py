"""Save the train loaders' states with a checkpoint, and resume from them."""
