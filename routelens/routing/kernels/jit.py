"""Runs a Python function of tiles as machine code for this processor, on torch's own threads.

llvmlite compiles a kernel in a fraction of a second, and needs no compiler on the machine.
"""

from __future__ import annotations

import ctypes
import math
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from routelens.routing.kernels.tiles import FLOATS, LANES, Emit, Tile, from_bfloat16, shuffle, splat, to_bfloat16

Kinds = tuple[tuple[str, torch.dtype | None], ...]  # each argument's name, and its type if it is a tensor

_compiling = threading.Lock()


@dataclass
class Index:
    """A whole number known only when the kernel runs."""

    emit: Emit
    name: str

    def __str__(self) -> str:
        return self.name

    def _with(self, instruction: str, other: Index | int) -> Index:
        return Index(self.emit, self.emit(f"{instruction} i64 {self}, {other}"))

    def __add__(self, other: Index | int) -> Index:
        return self._with("add", other)

    def __sub__(self, other: Index | int) -> Index:
        return self._with("sub", other)

    def __mul__(self, other: Index | int) -> Index:
        return self._with("mul", other)

    def __floordiv__(self, other: Index | int) -> Index:
        return self._with("sdiv", other)

    def __mod__(self, other: Index | int) -> Index:
        return self._with("srem", other)

    def __lt__(self, other: Index | int) -> Index:
        return self._with("icmp slt", other)

    def __gt__(self, other: Index | int) -> Index:
        return self._with("icmp sgt", other)

    def at_most(self, limit: Index | int) -> Index:
        return Index(self.emit, self.emit(f"select i1 {self < limit}, i64 {self}, i64 {limit}"))

    def equals(self, other: Index | int) -> Index:
        return self._with("icmp eq", other)


@dataclass
class Pointer:
    """To float32 or bfloat16 values. Nothing checks its bounds: a kernel's caller answers for shapes and strides."""

    code: Code
    name: str
    bfloat16: bool = False

    @property
    def element(self) -> str:
        return "i16" if self.bfloat16 else "float"

    def __add__(self, offset: Index | int) -> Pointer:
        return replace(self, name=self.code.emit(f"getelementptr {self.element}, ptr {self.name}, i64 {offset}"))

    def load(self, *shape: int) -> Tile:
        emit, registers = self.code.emit, []
        for address, width in self._registers(shape):
            loaded = emit(f"load <{width} x {self.element}>, ptr {address}, align 2")
            loaded = from_bfloat16(emit, loaded, width) if self.bfloat16 else loaded
            lanes = [lane % width for lane in range(LANES)]
            registers.append(loaded if width == LANES else shuffle(emit, loaded, loaded, lanes, width))
        return Tile(emit, shape, registers)

    def spread(self, *shape: int) -> Tile:
        """One value for each row of `shape`, repeated along its last axis."""
        if shape[-1] % LANES:
            return self.load(*shape[:-1], 1).broadcast_to(shape)
        # A load fills a whole register with one value at no cost, where a shuffle would take a turn.
        rows = [(self + row).load(1).registers[0] for row in range(math.prod(shape[:-1]))]
        return Tile(self.code.emit, shape, [register for register in rows for _ in range(shape[-1] // LANES)])

    def store(self, tile: Tile) -> None:
        for register, (address, width) in zip(tile.registers, self._registers(tile.shape), strict=True):
            used = register if width == LANES else shuffle(tile.emit, register, register, list(range(width)))
            used = to_bfloat16(tile.emit, used, width) if self.bfloat16 else used
            self.code.lines.append(f"store <{width} x {self.element}> {used}, ptr {address}, align 2")

    def add(self, tile: Tile) -> None:
        self.store(self.load(*tile.shape) + tile)

    def prefetch(self, size: int = 1) -> None:
        """A hint, which is harmless at any address."""
        for address, _ in self._registers((size,)):
            self.code.lines.append(f"call void @llvm.prefetch.p0(ptr {address}, i32 0, i32 2, i32 1)")

    def follow(self, index: Index) -> Pointer:
        """Where this points to a table of 64-bit addresses: one of them."""
        return Pointer(self.code, self.code.emit(f"load ptr, ptr {(self + index * 2).name}"))

    def _registers(self, shape: tuple[int, ...]) -> list[tuple[str, int]]:
        size = math.prod(shape)
        return [((self + start).name, min(LANES, size - start)) for start in range(0, size, LANES)]


class Code:
    """The kernel being written. `chunk` numbers its piece of the work, and `thread` the thread that took it."""

    chunk: Index
    thread: Index

    def __init__(self) -> None:
        self.entry: list[str] = []
        self.lines: list[str] = []

    def emit(self, instruction: str) -> str:
        name = f"%v{len(self.lines)}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def full(self, value: float, *shape: int) -> Tile:
        return Tile(self.emit, shape, [splat(value)] * math.ceil(math.prod(shape) / LANES))

    def variable(self, initial: Tile) -> Pointer:
        """Room for a tile that changes inside a loop."""
        pointer = Pointer(self, self._reserve(f"[{len(initial.registers)} x {FLOATS}]"))
        pointer.store(initial)
        return pointer

    @contextmanager
    def when(self, condition: Index) -> Iterator[None]:
        label = len(self.lines)
        self.lines += [f"br i1 {condition}, label %then{label}, label %after{label}", f"then{label}:"]
        yield
        self.lines += [f"br label %after{label}", f"after{label}:"]

    def range(self, start: Index | int, stop: Index | int, step: int = 1) -> Iterator[Index]:
        """A loop in the kernel. Python passes through its body once, to write it."""
        counter, label = self._reserve("i64"), len(self.lines)
        self.lines += [f"store i64 {start}, ptr {counter}", f"br label %loop{label}", f"loop{label}:"]
        index = Index(self.emit, self.emit(f"load i64, ptr {counter}"))
        with self.when(index < stop if step > 0 else index > stop):
            yield index
            following = index + step
            self.lines += [f"store i64 {following}, ptr {counter}", f"br label %loop{label}", f"unreached{label}:"]

    def _reserve(self, kind: str) -> str:
        name = f"%stack{len(self.entry)}"
        self.entry.append(f"{name} = alloca {kind}, align 64")
        return name


def launch(kernel: Callable[..., None], form: Hashable, chunks: int, **given: Tensor | float) -> None:
    """Run `kernel(code, form, arguments)` once for each chunk. It is compiled for each `form` that it meets.

    The kernel gets a whole number as an `Index`, and a tensor or a float as a `Pointer`.
    """
    arguments = {
        name: torch.full((1,), value, dtype=torch.float32, device="cpu") if isinstance(value, float) else value
        for name, value in given.items()
    }
    kinds = tuple((name, getattr(value, "dtype", None)) for name, value in arguments.items())
    with _compiling:
        function, _ = _compiled(kernel, form, kinds)
    values = [value.data_ptr() if isinstance(value, Tensor) else value for value in arguments.values()]
    block = (ctypes.c_int64 * (3 + len(values)))(0, 0, chunks, *values)
    if (parallel := _openmp()) is None:
        function(block)
    else:
        parallel(function, block, torch.get_num_threads(), 0)


@cache
def _openmp() -> Any:
    """The OpenMP runtime that torch loaded, if it has one. Threads of our own would compete with its idle ones."""
    return getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)


@cache
def _compiled(kernel: Callable[..., None], form: Hashable, kinds: Kinds) -> tuple[Any, Any]:
    """The function, and the engine that owns its machine code."""
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    processor = {"cpu": llvm.get_host_cpu_name(), "features": llvm.get_host_cpu_features().flatten()}
    if torch.backends.cpu.get_cpu_capability() == "AVX2":  # ATEN_CPU_CAPABILITY may hold torch below the processor
        processor["features"] += ",-avx512f"
    machine = llvm.Target.from_default_triple().create_target_machine(**processor, opt=1, jit=True)
    module = llvm.parse_assembly(_written(kernel, form, kinds))
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()  # This moves variables to registers. LLVM's other passes take longer than they save.
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(0)))
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(engine.get_function_address("kernel")), engine


def _written(kernel: Callable[..., None], form: Hashable, kinds: Kinds) -> str:
    """A function of one block of numbers: threads so far, chunks taken, chunks in all, then the arguments."""
    code = Code()
    emit = code.emit
    threads, taken, chunks, *slots = (emit(f"getelementptr i64, ptr %block, i64 {n}") for n in range(3 + len(kinds)))
    arguments = {
        name: Index(emit, emit(f"load i64, ptr {slot}"))
        if dtype is None
        else Pointer(code, emit(f"load ptr, ptr {slot}"), dtype == torch.bfloat16)
        for (name, dtype), slot in zip(kinds, slots, strict=True)
    }
    count = Index(emit, emit(f"load i64, ptr {chunks}"))
    code.thread = Index(emit, emit(f"atomicrmw add ptr {threads}, i64 1 monotonic"))
    for _ in code.range(0, count):
        code.chunk = Index(emit, emit(f"atomicrmw add ptr {taken}, i64 1 monotonic"))
        with code.when(code.chunk < count):
            kernel(code, form, SimpleNamespace(**arguments))
    declarations = [
        f"declare {FLOATS} @llvm.sqrt.v{LANES}f32({FLOATS})",
        "declare void @llvm.prefetch.p0(ptr, i32, i32, i32)",
    ]
    header = 'define void @kernel(ptr %block) nounwind "probe-stack"="inline-asm" {'
    return "\n".join([*declarations, header, *code.entry, *code.lines, "ret void", "}"])
