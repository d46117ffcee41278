"""Small float32 arrays of fixed shape in SIMD registers: the part of Triton's language that `rules` uses.

Nothing is computed here. Each operation adds LLVM instructions to the kernel that is being written.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

LANES = 16  # LLVM splits these vectors on processors with narrower registers
FLOATS, INTEGERS = f"<{LANES} x float>", f"<{LANES} x i32>"
Emit = Callable[[str], str]  # adds one instruction, and returns the name of its result


def splat(value: float) -> str:
    return f"splat (float 0x{struct.pack('>d', np.float32(value)).hex()})"


def shuffle(emit: Emit, first: str, second: str, lanes: list[int], width: int = LANES) -> str:
    mask = ", ".join(f"i32 {lane}" for lane in lanes)
    return emit(f"shufflevector <{width} x float> {first}, <{width} x float> {second}, <{len(lanes)} x i32> <{mask}>")


def from_bfloat16(emit: Emit, halves: str, width: int) -> str:
    """A bfloat16 is the upper half of a float32."""
    bits = emit(f"zext <{width} x i16> {halves} to <{width} x i32>")
    bits = emit(f"shl <{width} x i32> {bits}, splat (i32 16)")
    return emit(f"bitcast <{width} x i32> {bits} to <{width} x float>")


def to_bfloat16(emit: Emit, floats: str, width: int) -> str:
    """Rounds to the nearest. LLVM's own conversion calls a function for each value on most processors."""
    bits = emit(f"bitcast <{width} x float> {floats} to <{width} x i32>")
    bits = emit(f"add <{width} x i32> {bits}, splat (i32 {2**15})")
    bits = emit(f"lshr <{width} x i32> {bits}, splat (i32 16)")
    return emit(f"trunc <{width} x i32> {bits} to <{width} x i16>")


def _operator(instruction: str, reflected: bool = False) -> Callable[[Tile, Tile | float], Tile]:
    template = f"{instruction} {FLOATS} {{}}, {{}}"
    return lambda self, other: _each(template, other, self) if reflected else _each(template, self, other)


@dataclass
class Tile:
    emit: Emit
    shape: tuple[int, ...]
    registers: list[str]  # the elements in row-major order; the last register's spare lanes are never read

    # "contract" lets a product and a sum become one instruction.
    __add__ = __radd__ = _operator("fadd contract")
    __mul__ = __rmul__ = _operator("fmul contract")
    __sub__, __rsub__ = _operator("fsub contract"), _operator("fsub contract", reflected=True)
    __truediv__, __rtruediv__ = _operator("fdiv"), _operator("fdiv", reflected=True)
    __gt__, __lt__ = _operator("fcmp ogt"), _operator("fcmp olt")

    @property
    def places(self) -> np.ndarray:
        return np.arange(math.prod(self.shape)).reshape(self.shape)

    def take(self, places: np.ndarray) -> Tile:
        """The elements at `places`, in its shape. Broadcasts and reductions come down to this."""
        flat = places.ravel().tolist()
        wanted = [(flat[start : start + LANES] * LANES)[:LANES] for start in range(0, len(flat), LANES)]
        return Tile(self.emit, places.shape, [self._gather(each) for each in wanted])

    def broadcast_to(self, shape: tuple[int, ...]) -> Tile:
        return self if shape == self.shape else self.take(np.broadcast_to(self.places, shape))

    def _gather(self, places: list[int]) -> str:
        """One register of the elements at `places`, filled from one source register at a time."""
        first, *others = dict.fromkeys(place // LANES for place in places)
        register, lanes = self.registers[first], [place % LANES for place in places]
        for source in others or [first]:
            lanes = [LANES + at % LANES if at // LANES == source else lanes[n] for n, at in enumerate(places)]
            register, lanes = shuffle(self.emit, register, self.registers[source], lanes), list(range(LANES))
        return register


def _each(template: str, *operands: Tile | float) -> Tile:
    """Broadcast tiles and numbers to one shape, and add the instruction `template` for each register."""
    tiles = [operand for operand in operands if isinstance(operand, Tile)]
    emit, shape = tiles[0].emit, np.broadcast_shapes(*(tile.shape for tile in tiles))
    count = math.ceil(math.prod(shape) / LANES)
    columns = [x.broadcast_to(shape).registers if isinstance(x, Tile) else [splat(x)] * count for x in operands]
    return Tile(emit, shape, [emit(template.format(*row)) for row in zip(*columns, strict=True)])


def _fold(combine: Callable[[Tile, Tile], Tile], x: Tile, axis: int) -> Tile:
    """Reduce an axis by one of its prime factors at a time: neighbours meet, and the registers stay full."""
    while (size := x.shape[axis]) > 1:
        ways = next(factor for factor in range(2, size + 1) if size % factor == 0)
        x = reduce(combine, [x.take(x.places.take(range(start, size, ways), axis)) for start in range(ways)])
    return x


def _on_bits(instruction: str, x: Tile, amount: int) -> Tile:
    bits = _each(f"bitcast {FLOATS} {{}} to {INTEGERS}", x)
    changed = _each(f"{instruction} {INTEGERS} {{}}, splat (i32 {amount})", bits)
    return _each(f"bitcast {INTEGERS} {{}} to {FLOATS}", changed)


def _polynomial(x: Tile, coefficients: list[Any]) -> Tile:
    return reduce(lambda higher, coefficient: higher * x + coefficient, reversed(coefficients))


def where(condition: Tile, a: Tile | float, b: Tile | float) -> Tile:
    return _each(f"select <{LANES} x i1> {{}}, {FLOATS} {{}}, {FLOATS} {{}}", condition, a, b)


def maximum(a: Tile, b: Tile | float) -> Tile:
    return where(a < b, b, a)  # keeps a NaN in `a`


def sum(x: Tile, axis: int, keep_dims: bool) -> Tile:
    return _fold(lambda a, b: a + b, x, axis)


def max(x: Tile, axis: int, keep_dims: bool) -> Tile:
    return _fold(maximum, x, axis)


def sqrt(x: Tile) -> Tile:
    return _each(f"call {FLOATS} @llvm.sqrt.v{LANES}f32({FLOATS} {{}})", x)


def exp(x: Tile) -> Tile:
    """For x below 88. With x = n ln 2 + r, it is 2^n times the Taylor series at r. Below −87.7 it is 0."""
    x = maximum(x, -88.0)
    magic = 1.5 * 2**23 + 127  # adding it rounds to a whole number, and leaves n + 127 in the lowest bits
    rounded = x * math.log2(math.e) + magic
    n = rounded - magic
    r = x - n * (355 / 512) - n * (math.log(2) - 355 / 512)  # in two parts, so that the first product is exact
    return _polynomial(r, [1 / math.factorial(power) for power in range(8)]) * _on_bits("shl", rounded, 23)


def log(x: Tile) -> Tile:
    """For x above 0. With x = 2^n m and m near 1, it is n ln 2 + 2 atanh((m − 1) / (m + 1))."""
    exponent = _on_bits("lshr", x * math.sqrt(2), 23)  # n + 127, as an integer
    n = _on_bits("or", exponent, 0x4B000000) - (2**23 + 127)  # those are the bits of 2^23
    power = _on_bits("shl", exponent, 23)
    z = (x - power) / (x + power)
    return n * math.log(2) + z * _polynomial(z * z, [2 / odd for odd in (1, 3, 5, 7, 9)])
