"""Serve each loader to the trainer's loops, through a chain of stages."""
