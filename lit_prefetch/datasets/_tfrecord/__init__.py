"""TFRecord shards: their framing, and their Examples."""
