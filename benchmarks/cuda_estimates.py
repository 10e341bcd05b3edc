"""Registers and instructions a value in the CUDA kernels' hot loops, from their disassembly.

These are estimates, and no timings: it needs no GPU. It needs cuobjdump and nvdisasm, from the
CUDA toolkit or from `pip install nvidia-cuda-cuobjdump nvidia-cuda-nvdisasm`.
"""

import argparse
import functools
import heapq
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import timing

import nuq_observers as nuq

BITS = 4
SEARCH = "SEARCH"  # Marks the branch that closes the loop of the binary search.
LOAD, STORE = r"LDG\.E\.128", r"STG\.E\.128"


class Instruction(NamedTuple):
    text: str
    target: int | None  # Where it may branch to.
    goes_on: bool


Code = list[Instruction]


def cuobjdump(*arguments: object) -> str:
    folders = (
        os.environ["PATH"],
        "/usr/local/cuda/bin",
        *map(str, Path(sysconfig.get_path("purelib")).glob("nvidia/*/bin")),
    )
    path = os.pathsep.join(folders)
    program = shutil.which("cuobjdump", path=path)
    if program is None or shutil.which("nvdisasm", path=path) is None:
        sys.exit("pip install nvidia-cuda-cuobjdump nvidia-cuda-nvdisasm")
    library = next((f for p in nuq.__path__ for f in Path(p).glob("libnuq_cuda.so")), None)
    if library is None:
        sys.exit("the package was built without its CUDA kernels")
    command = [program, *map(str, arguments), library]
    variables = os.environ | {"PATH": path}
    return subprocess.run(command, env=variables, capture_output=True, text=True, check=True).stdout


def parse(listing: str) -> Code:
    lines = re.findall(r"^\s+/\*([0-9a-f]{4,})\*/\s+(.*?)\s*;", listing, re.MULTILINE)
    places = {int(address, 16): i for i, (address, _) in enumerate(lines)}
    code = []
    for _, text in lines:
        branch = re.search(r"\bBRA\b.*0x([0-9a-f]+)$", text)
        ends = re.fullmatch(r"BRA 0x\w+|EXIT|RET.*", text)
        code.append(Instruction(text, places[int(branch[1], 16)] if branch else None, not ends))
    return code


def loops(code: Code) -> Iterator[range]:
    for end, instruction in enumerate(code):
        if instruction.target is not None and instruction.target <= end:
            yield range(instruction.target, end + 1)


def count(pattern: str, code: Code, part: range) -> int:
    return sum(bool(re.search(pattern, code[i].text)) for i in part)


def shortest_trip(code: Code, stops: list[str]) -> int:
    """The fewest instructions round a loop that meets the stops in their order.

    That leaves out what is rare or optional, such as a division's slow path, or stochastic
    rounding. The loop of a search counts once for each bit after the first.
    """
    texts, costs = [instruction.text for instruction in code], [1] * len(code)
    for loop in loops(code):
        reads = count(r"\bLDS\b", code, loop)
        if count("BRA", code, loop) == 1 and 1 < reads <= count("FSETP.GT", code, loop):
            texts[loop[-1]], costs[loop.start : loop.stop] = SEARCH, [BITS - 1] * len(loop)
    queue = [(0, i, i, 0) for i, text in enumerate(texts) if re.search(stops[0], text)]
    seen = set()
    while queue:
        cost, start, at, met = heapq.heappop(queue)
        if at == start and met == len(stops):
            return cost
        if (start, at, met) in seen:
            continue
        seen.add((start, at, met))
        met += met < len(stops) and bool(re.search(stops[met], texts[at]))
        branch = None if texts[at] == SEARCH else code[at].target
        for following in (at + 1 if code[at].goes_on else None, branch):
            if following is not None and following < len(code):
                heapq.heappush(queue, (cost + costs[at], start, following, met))
    raise ValueError(f"no loop meets {stops}")


def through(stops: list[str], values: int) -> Callable[[Code], float]:
    return lambda code: shortest_trip(code, stops) / values


def for_each_weight(code: Code, row_tiles: int) -> float:
    """A trip runs the whole loop. An mma takes 8 weights from each lane, for one tile of rows."""
    loop = min((loop for loop in loops(code) if count("HMMA", code, loop)), key=len)
    return len(loop) / (8 * count("HMMA", code, loop) / row_tiles)


def hot_loops() -> Iterator[tuple[str, str, Callable[[Code], float]]]:
    """Each one's title, a pattern for its kernel's symbol, and how to count it."""
    for dtype, symbol, values in (("float32", "If", 4), ("bfloat16", "INS_8BFloat16", 8)):
        rounding, packing = [LOAD, SEARCH, STORE], [LOAD, *[SEARCH] * (8 // values), "STG"]
        yield f"Rounding, one scale, {dtype}", f"one_scale{symbol}", through(rounding, values)
        yield (
            f"Rounding, many scales, {dtype}",
            f"12round_values{symbol}(f|ES1_)E",
            through(rounding, values),
        )
        yield f"Rounding and packing, {dtype}", f"8quantize{symbol}", through(packing, 8)
        yield f"Dequantizing, {dtype}", f"10dequantize{symbol}", through([STORE, "LDG"], values)
    for bits, rows in ((4, 8), (4, 16), (4, 32), (3, 8), (2, 8)):
        symbol = f"tensor_productINS_8BFloat16ELi{bits}E.*Li{rows // 8}ELi1EEE"
        title = f"Product, {bits} bits, {rows} rows"
        yield title, symbol, functools.partial(for_each_weight, row_tiles=rows // 8)
    yield "GPTQ's sweep", "5sweep", through(["VOTE", "SHFL", "SHFL"], 1)


def estimates(architecture: str) -> dict[str, str]:
    usage = cuobjdump("-arch", architecture, "-res-usage")
    registers = dict(re.findall(r"Function (\w+):\s+REG:(\d+)", usage))
    if not registers:
        sys.exit(f"the library has no code for {architecture}")
    chosen = [
        (title, next(name for name in registers if re.search(symbol, name)), measure)
        for title, symbol, measure in hot_loops()
        if architecture != "sm_75" or "tensor" not in symbol
    ]
    names = ",".join(name for _, name, _ in chosen)
    parts = re.split(r"Function : (\w+)", cuobjdump("-arch", architecture, "-sass", "-fun", names))
    listings = dict(zip(parts[1::2], parts[2::2], strict=True))
    return {
        title: f"{registers[name]}, {measure(parse(listings[name])):.1f}"
        for title, name, measure in chosen
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architectures", nargs="*", help="such as sm_90; by default, all built")
    chosen = parser.parse_args().architectures or re.findall(r"sm_\d+", cuobjdump("-lelf"))
    columns = [estimates(architecture) for architecture in chosen]
    rows = ([title, *(column.get(title, "") for column in columns)] for title, *_ in hot_loops())
    timing.print_table(["Estimates: registers, instructions a value", *chosen], rows)


if __name__ == "__main__":
    main()
