"""Compiles every variant of the Triton kernel for sm_90, which needs no GPU."""

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from cdl_lightning.kernels.omp_triton import pursue

if __name__ == "__main__":
    for kind in ("fp32", "fp64"):
        for signed in (True, False):
            constants = {"SIGNED": signed, "ATOMS": 256, "SLOTS": 8}
            signature = dict.fromkeys(pursue.arg_names, f"*{kind}")
            signature |= {"indices": "*i64", "n_atoms": "i32", "sparsity": "i32", "noise": "fp32"}
            signature |= dict.fromkeys(constants, "constexpr")
            source = ASTSource(pursue, signature, constants)
            kernel = triton.compile(source, GPUTarget("cuda", 90, 32))
            print(kind, signed, ".target sm_90" in kernel.asm["ptx"], len(kernel.asm["cubin"]) > 0)
