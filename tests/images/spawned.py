"""For spawned workers, which import this module and so should not have to import Lightning."""

from torch.utils.data import get_worker_info


def set_label(_):
    get_worker_info().dataset.target_transform = float
