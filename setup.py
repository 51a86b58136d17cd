"""Builds the CPU kernels: a plain C library that includes no torch or Python header."""

import sys
from pathlib import Path

from setuptools import Extension, setup

SOURCES = Path("tpquant/kernels/cpu/csrc")
# Fusing a multiply with an add would change the bits that exact mode promises.
FLAGS = ["-std=c++17", "-O3", "-g0", "-fno-wrapv", "-ffp-contract=off", "-fno-trapping-math", "-fno-math-errno"]
# On Linux torch has already loaded libgomp, so the kernels share its thread pool.
OPENMP = ["-fopenmp"] if sys.platform == "linux" else []

setup(
    ext_modules=[
        Extension(
            "tpquant.kernels.cpu._library",
            sources=sorted(map(str, SOURCES.glob("*.cpp"))),
            depends=sorted(map(str, SOURCES.glob("*.h"))),
            extra_compile_args=FLAGS + OPENMP,
            extra_link_args=OPENMP,
            py_limited_api=True,
            optional=True,  # without a compiler, the package runs on its plain-torch kernels
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
