"""Which cases `make test` runs, and why a test may be skipped. As a pytest plugin, it fails any other skip."""

import enum

import pytest


def quick_and_slow(quick, cases):
    """Returns cases for `parametrize`: `make test` runs those in `quick`, and `make test-all` the other `cases` too."""
    slow = [case if isinstance(case, tuple) else (case,) for case in cases if case not in quick]
    return [*quick, *(pytest.param(*case, marks=pytest.mark.slow) for case in slow)]


class Needs(enum.Enum):
    """What a machine may lack. A skip with any other reason is a failure."""

    GPU = "needs a CUDA device"
    MORE_GPUS = "needs a GPU for each rank"
    NO_GPU = "needs Triton's interpreter, which is off where test/gpu runs the real kernels"
    TRITON = "needs Triton, which exists only for Linux"
    AVX512 = "needs a CPU with AVX-512"
    SIMDE = "needs x86 and SIMDe's headers (libsimde-dev)"
    NEON_TOOLS = "needs qemu-user and an AArch64 compiler"
    NAMESPACES = "needs network namespaces: Linux, iproute2 and root"

    def skip(self):
        """Skips the running test, or the whole module if it is being imported."""
        pytest.skip(self.value, allow_module_level=True)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _fail_unlisted_skip((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _fail_unlisted_skip((yield))


def _fail_unlisted_skip(report):
    if not report.skipped or hasattr(report, "wasxfail"):
        return report
    reason = report.longrepr[2].removeprefix("Skipped: ")
    if reason not in [need.value for need in Needs]:
        report.outcome = "failed"
        report.longrepr = f"skipped for a reason that support.selection.Needs does not list: {reason}"
    return report
