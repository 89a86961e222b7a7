"""The argument ``device_transform``: one function for all stages, or a dict of them by stage."""

from collections.abc import Mapping

from lit_prefetch._core.transfer import Transform

STAGES = ("train", "val", "test", "predict")
DeviceTransform = Transform | Mapping[str, Transform | None] | None


def transforms_by_stage(transform: DeviceTransform) -> dict[str, Transform | None]:
    chosen = dict(transform) if isinstance(transform, Mapping) else dict.fromkeys(STAGES, transform)
    unknown = set(chosen) - set(STAGES)
    if unknown:
        raise ValueError(f"device_transform has the stages {sorted(unknown)}; they are {', '.join(STAGES)}")
    for value in chosen.values():
        if value is not None and not callable(value):
            raise TypeError(f"device_transform must be callable, not {value!r}")
    return {stage: chosen.get(stage) for stage in STAGES}
