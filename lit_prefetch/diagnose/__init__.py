"""Look at a DataModule's data before training: how fast it loads, what is broken, and what it shows."""

from lit_prefetch.diagnose.checking import BadSample, check
from lit_prefetch.diagnose.previewing import preview
from lit_prefetch.diagnose.profiling import Profile, Trial, profile

__all__ = ["BadSample", "Profile", "Trial", "check", "preview", "profile"]
