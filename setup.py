"""The image kernel, in two optional libraries. Where one cannot be built, Pillow gives the same pixels."""

from setuptools import Extension, setup

FOLDER = "lit_prefetch/images/_backends/c"
# A fused multiply-add would round differently. Ignoring traps changes no value, and lets more loops be vectorised.
FLAGS = ["-O3", "-ffp-contract=off", "-fno-trapping-math", "-fno-strict-aliasing", "-fvisibility=hidden"]


def library(name: str, sources: list[str], needs: str) -> Extension:
    return Extension(
        f"lit_prefetch.images._backends.c.{name}",
        [f"{FOLDER}/{source}.c" for source in sources],
        depends=[f"{FOLDER}/kernel.h"],
        libraries=[needs],
        extra_compile_args=FLAGS,
        py_limited_api=True,
        optional=True,
    )


setup(
    ext_modules=[
        library("libkernel", ["kernel", "resize", "affine", "colour", "filters", "floats"], needs="m"),
        library("libdecoder", ["jpeg"], needs="jpeg"),
    ],
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
