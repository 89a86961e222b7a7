"""The way into Lightning's loop. Only `public` imports Lightning, so `pytorch_lightning` can share the rest."""
