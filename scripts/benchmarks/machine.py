"""Tells the numerical libraries which vector instructions to use, and describes the CPU.

The libraries read these environment variables as they load, so this module must be imported before
any of them. That is also why ``--avx2`` is read here, before the arguments are parsed.
"""

import os
import platform
import sys
from pathlib import Path

_CPU_INFO_PATH = Path("/proc/cpuinfo")
_CPU_INFO = _CPU_INFO_PATH.read_text() if _CPU_INFO_PATH.exists() else ""
_IS_HELD_TO_AVX2 = "--avx2" in sys.argv
_USES_AVX512 = "avx512f" in _CPU_INFO and not _IS_HELD_TO_AVX2

if _USES_AVX512:
    # The OpenBLAS inside SPAMS takes new CPUs for old ones, and then runs at half the speed.
    os.environ["OPENBLAS_CORETYPE"] = "SkylakeX"
if _IS_HELD_TO_AVX2:
    os.environ |= {
        "OPENBLAS_CORETYPE": "Haswell",
        "NUMBA_CPU_NAME": "haswell",
        "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+bmi,+bmi2",
        "ATEN_CPU_CAPABILITY": "avx2",
        "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    }


def description() -> str:
    """The CPU's name, its number of cores, and the vector instructions in use."""
    return f"{_cpu_name()}, {os.cpu_count()} cores, {_vector_instructions()}"


def _cpu_name() -> str:
    for line in _CPU_INFO.splitlines():
        if line.startswith("model name"):
            return line.split(":")[1].strip()
    return platform.processor()


def _vector_instructions() -> str:
    if _USES_AVX512:
        return "AVX-512"
    if "avx2" in _CPU_INFO:
        return "AVX2"
    return platform.machine()
