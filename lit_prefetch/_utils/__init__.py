"""Small helpers that know nothing of loaders."""
