"""Compile the Triton kernels for an H100 (sm_90), with or without a GPU, and list their registers and spills.

python benchmarks/registers.py [--quick]
"""

import argparse
import io
import re
from contextlib import redirect_stdout

import triton
from shapes import SHAPES
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from routelens.routing.kernels import gpu
from routelens.routing.kernels.form import Form


def compiled(kernel, form: Form, dtype: str):
    """As a launch would compile it: every pointer is a multiple of 16."""
    constants = gpu.configuration(form)
    options = {name: constants.pop(name) for name in ("num_warps", "enable_fp_fusion")}
    signature, aligned = {}, {}
    for place, name in enumerate(kernel.arg_names):
        if name in constants:
            signature[name] = "constexpr"
        elif name == "gain":
            signature[name] = "fp32"
        elif name in gpu.NUMBERS:
            signature[name] = "i32"
        else:
            signature[name] = f"*{dtype}" if name in ("votes", "of_votes") else "*fp32"
            aligned[place,] = [["tt.divisibility", 16]]
    return triton.compile(ASTSource(kernel, signature, constants, aligned), GPUTarget("cuda", 90, 32), options)


def usage(kernel, form: Form, dtype: str) -> tuple[int, int]:
    """Registers for each thread, and bytes of them spilled, as ptxas reports."""
    triton.knobs.compilation.always_compile = triton.knobs.nvidia.dump_ptxas_log = True
    with redirect_stdout(io.StringIO()) as printed:
        compiled(kernel, form, dtype)
    report = printed.getvalue()
    return int(re.search(r"Used (\d+) registers", report)[1]), int(re.search(r"(\d+) bytes spill stores", report)[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="three small forms that between them take every branch")
    if parser.parse_args().quick:
        cases = [
            (Form(5, 3, 7, "optim"), "fp32"),
            (Form(8, 8, 16, "attention", started=True), "fp32"),
            (Form(70, 16, 16, normalised=True, selu=True), "bf16"),
        ]
    else:
        sizes = dict.fromkeys((shape.inputs, shape.outputs, shape.dim) for shape in SHAPES)
        cases = [(Form(*size), "fp32") for size in sizes]
        cases += [(Form(*size, normalised=True, selu=True), "bf16") for size in sizes if size[0] <= 32]
        cases += [(Form(32, 10, 16, "optim"), "bf16"), (Form(32, 10, 16, "attention", started=True), "bf16")]
    print("| Inputs, outputs, dim | Router | Votes | Warps | Forward: registers, bytes spilled | Backward |")
    print("| --- " * 6 + "|")
    for form, dtype in cases:
        used = ["{}, {}".format(*usage(kernel, form, dtype)) for kernel in (gpu.forward_kernel, gpu.backward_kernel)]
        votes = dtype + (", norm and SELU folded" if form.selu else "")
        cells = ["{}, {}, {}".format(*form), form.rule, votes, gpu.configuration(form)["num_warps"], *used]
        print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
