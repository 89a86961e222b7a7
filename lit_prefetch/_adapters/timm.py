"""timm's transforms, by the names of their classes."""

RESIZES = ("RandomResizedCropAndInterpolation", "ResizeKeepRatio")
CROPS_AND_FLIPS = ("CenterCropOrPad",)
TO_BYTE_TENSORS = ("MaybePILToTensor",)
TO_FLOAT_TENSORS = ("MaybeToTensor",)


def transform_name(step: object) -> str:
    """Return the name of the step's class if that is timm's own, and else an empty string."""
    return type(step).__name__ if type(step).__module__.startswith("timm.data") else ""
