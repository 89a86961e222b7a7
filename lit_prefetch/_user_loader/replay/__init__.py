"""Resume a loader that has no state of its own, by starting its interrupted pass again and skipping ahead."""
