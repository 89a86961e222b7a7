"""Ordinary inputs about which a guess would give a wrong batch."""
