"""Compiles every variant of the Triton kernel for sm_90, which needs no GPU."""

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from cdl_lightning.kernels.omp_triton import pursue

if __name__ == "__main__":
    for kind in ("fp32", "fp64"):
        for has_gram in (True, False):
            constants = {
                "HAS_GRAM": has_gram,
                "SIGNED": kind == "fp32",
                "ATOMS": 256,
                "FEATURES": 16,
                "SLOTS": 8,
            }
            signature = dict.fromkeys(pursue.arg_names, f"*{kind}")
            signature |= {
                "indices": "*i64",
                "n": "i32",
                "m": "i32",
                "sparsity": "i32",
                "noise": "fp32",
            }
            signature |= dict.fromkeys(constants, "constexpr")
            kernel = triton.compile(
                ASTSource(pursue, signature, constants), GPUTarget("cuda", 90, 32)
            )
            print(
                kind, has_gram, ".target sm_90" in kernel.asm["ptx"], len(kernel.asm["cubin"]) > 0
            )
