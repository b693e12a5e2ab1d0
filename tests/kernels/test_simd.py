import os
import platform
import subprocess
import sys

import pytest

# Compiled and never run, so any x86 processor will do.
ASSEMBLY_SCRIPT = """
import numba
from pc3d_kernels.cpu.simd import load_vector, minimum, store_vector

@numba.njit("(float32[::1], float32[::1])")
def update_minima(minima, values):
    store_vector(minima, 0, minimum(load_vector(values, 0, 8), load_vector(minima, 0, 8)))

print(update_minima.inspect_asm(update_minima.signatures[0]))
"""


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="it compiles for x86")
def test_stores_are_not_masked_on_amd_avx2():
    amd_environment = {"NUMBA_CPU_NAME": "znver3", "NUMBA_CPU_FEATURES": "+avx,+avx2"}
    assembly = subprocess.check_output(
        [sys.executable, "-c", ASSEMBLY_SCRIPT], env=os.environ | amd_environment, text=True
    )
    assert "vminps" in assembly
    assert "vmaskmov" not in assembly
