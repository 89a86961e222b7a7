"""Text, CSV and JSON files and other tables, for ``ImageTable`` and ``IndexFile``."""
