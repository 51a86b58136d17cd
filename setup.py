"""Builds the CPU kernels: a plain C library that includes no torch or Python header."""

import copy
import os
import platform
import sys
import tempfile
import zlib
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError, ExecError

SOURCES = Path("tpquant/kernels/cpu/csrc")
# Fusing a multiply with an add would change the bits that exact mode promises.
FLAGS = ["-std=c++17", "-O3", "-g0", "-fno-wrapv", "-ffp-contract=off", "-fno-trapping-math", "-fno-math-errno"]
# On Linux torch has already loaded libgomp, so the kernels share its thread pool.
OPENMP = ["-fopenmp"] if sys.platform == "linux" else []
WARNINGS = ["-Wall", "-Werror"] if os.environ.get("TPQUANT_WERROR") == "1" else []
# Python reads its structs from this header, and refuses a library that was built from another.
CHECKSUM = f"-DTPQUANT_HEADER_CHECKSUM={zlib.crc32((SOURCES / 'abi.h').read_bytes())}u"
# As csrc/extensions.h writes them. GNU binutils has both from 2.36.
NEWEST_INSTRUCTIONS = 'asm("tilezero %%tmm%c0; %{vex%} vpdpwssd %%ymm0, %%ymm0, %%ymm0" :: "i"(0));'


def library(name: str, *defines: str) -> Extension:
    return Extension(
        f"tpquant.kernels.cpu.{name}",
        sources=sorted(map(str, SOURCES.glob("*.cpp"))),
        depends=sorted(map(str, SOURCES.glob("*.h"))),
        extra_compile_args=[*FLAGS, *OPENMP, *WARNINGS, CHECKSUM, *defines],
        extra_link_args=OPENMP,
        py_limited_api=True,
    )


class BuildKernels(build_ext):
    """Without a compiler, the package runs on its plain-torch kernels. With one, any error fails the install."""

    def build_extensions(self) -> None:
        if not self._compiles(""):
            self.warn("no C++ compiler works here, so tpquant will run on its slow plain-torch kernels")
            self.extensions.clear()
        elif platform.machine() == "x86_64" and not self._compiles(NEWEST_INSTRUCTIONS):
            self.warn("this assembler knows no AMX or AVX-VNNI, so tpquant will not use them")
            for extension in self.extensions:
                extension.extra_compile_args.append("-DTPQUANT_OLD_ASSEMBLER")
        self.parallel = len(self.extensions)  # an editable install would drop it from setup's options
        super().build_extensions()

    def _compiles(self, statements: str) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            (source := Path(folder, "probe.cpp")).write_text(f"int main() {{ {statements} }}\n")
            try:
                self.compiler.compile([str(source)], output_dir=folder)
            except (CCompilerError, ExecError):
                return False
        return True

    def build_extension(self, extension: Extension) -> None:
        # The libraries share their sources. To be built at the same time, each needs a folder for its object files.
        command = copy.copy(self)
        command.build_temp = str(Path(self.build_temp, extension.name))
        build_ext.build_extension(command, extension)


# A library for each instruction set, so that the linker cannot mix their inline functions.
libraries = []
if os.environ.get("TPQUANT_NATIVE") != "0" and platform.machine() in ("x86_64", "aarch64", "arm64"):
    libraries.append(library("_library"))
    if platform.machine() == "x86_64":
        libraries.append(library("_library_avx512", "-DTPQUANT_AVX512"))

setup(
    ext_modules=libraries,
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
