"""Hydra and its config library, OmegaConf."""

import sys

from lit_prefetch._adapters.classes import is_instance


def is_config_list(value: object) -> bool:
    return is_instance(value, "omegaconf", "ListConfig")


def is_multirun() -> bool:
    if "hydra" not in sys.modules:
        return False
    from hydra.core.hydra_config import HydraConfig
    from hydra.types import RunMode

    return HydraConfig.initialized() and HydraConfig.get().mode == RunMode.MULTIRUN
