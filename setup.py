"""The image kernel, which is optional: where it cannot be built, Pillow gives the same pixels."""

from setuptools import Extension, setup

FOLDER = "lit_prefetch/images/_kernel"

setup(
    ext_modules=[
        Extension(
            "lit_prefetch.images._kernel.libkernel",
            [f"{FOLDER}/{name}.c" for name in ("kernel", "jpeg", "resize")],
            depends=[f"{FOLDER}/kernel.h"],
            libraries=["jpeg", "m"],
            extra_compile_args=["-O3", "-ffp-contract=off", "-fno-strict-aliasing", "-fvisibility=hidden"],
            py_limited_api=True,
            optional=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
