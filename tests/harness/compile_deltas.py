"""Compile each kernel of the deltas for an H100, with no GPU, and print the sizes of the binaries."""

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from verl_sglang_fast.kernels import triton_delta, triton_pack

TYPES = {
    **dict.fromkeys(("new", "old"), "*i16"),
    **dict.fromkeys(("strips", "starts", "rows", "targets"), "*i64"),
    **dict.fromkeys(("factors", "headers", "changed", "row_of_task", "sums"), "*i32"),
    "records": "*u8",
    "first_task": "i32",
}


def compile_for_hopper(kernel, **constants):
    signature = {name: TYPES.get(name, "constexpr") for name in kernel.arg_names}
    compiled = triton.compile(ASTSource(kernel, signature, constants), target=GPUTarget("cuda", 90, 32))
    print(len(compiled.asm["cubin"]))


if __name__ == "__main__":
    compile_for_hopper(triton_pack._measure_kernel, ALL_WHOLE=False)
    compile_for_hopper(triton_pack._measure_kernel, ALL_WHOLE=True)
    compile_for_hopper(triton_pack._pack_kernel)
    for wire, target in ((tl.bfloat16,) * 2, (tl.uint8,) * 2, (tl.bfloat16, tl.float32)):
        types = {"WIRE_TYPE": wire, "TARGET_TYPE": target, "CASTS": wire != target, "ITEMSIZE": wire.itemsize}
        compile_for_hopper(triton_delta._write_kernel, **types)
        compile_for_hopper(triton_delta._checksum_kernel, **types)
