"""Compile the kernels of deltas, merges, FP8 and checksums for an H100, with no GPU, and print their sizes."""

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from verl_sglang_fast.kernels import triton_checksum, triton_delta, triton_merge, triton_pack, triton_quantize

TYPES = {
    **dict.fromkeys(("new", "old"), "*i16"),
    **dict.fromkeys(("strips", "starts", "rows", "targets"), "*i64"),
    **dict.fromkeys(("factors", "headers", "changed", "row_of_task", "sums"), "*i32"),
    "records": "*u8",
    "first_task": "i32",
}


def compile_for_hopper(kernel, types=TYPES, **constants):
    signature = {name: types.get(name, "constexpr") for name in kernel.arg_names}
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
    merging = TYPES | {"row_of_block": "*i32", "sources": "*i64", "factors": "*fp32"}
    for rank, in_words in ((32, True), (4, False)):
        types = dict.fromkeys(("SOURCE_TYPE", "WIRE_TYPE", "TARGET_TYPE"), tl.bfloat16)
        shape = {"DOWN": 64, "ACROSS": 64, "TERMS": 16, "STEPS": 8}
        compile_for_hopper(triton_merge._merge_kernel, merging, **types, **shape, RANK=rank, IN_WORDS=in_words)
    quantizing = merging | {"scales": "*fp32", "maxima": "*fp32", "least_maximum": "fp32", "largest_code": "fp32"}
    types = dict.fromkeys(("SOURCE_TYPE", "WIRE_TYPE", "LAST_TYPE"), tl.bfloat16)
    compile_for_hopper(triton_quantize._quantize_kernel, quantizing, **types, CASTS=False, MODE=1, IN_WORDS=True)
    summing = {"words": "*i32", "weights": "*i64", "sums": "*i64", "in_last_chunk": "i32"}
    compile_for_hopper(triton_checksum._sum_kernel, summing, CHUNK=1 << 22, BLOCK=4096)
