"""Parts that know nothing of loaders or Lightning."""
