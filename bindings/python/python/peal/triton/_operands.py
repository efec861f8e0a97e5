"""What the generated functions are made of: the header's assembly, and its operands."""

import functools
import re
from pathlib import Path
from typing import Any

import triton
import triton.language as tl

from .. import include_dir


@functools.cache
def _read(file: str) -> str:
    return Path(include_dir(), file).read_text()


def body(file: str, declaration: str) -> Any:
    """The assembly of the header's function with this declaration, with its operands as LLVM names them."""
    text = _read(file)
    start = text.index('R"ptx(', text.index(f"PEAL_DEVICE {declaration} {{")) + len('R"ptx(')
    # Triton chooses the version of PTX, so what needs a late one is left out.
    assembly = re.sub(r'\)ptx" PEAL_ON_PTX_86_\(".*?"\) R"ptx\(', "", text[start:]).partition(')ptx"')[0]
    return tl.constexpr(re.sub(r"%(%|\d+)", lambda it: "%" if it[1] == "%" else f"${it[1]}", assembly))


@triton.jit
def wide(value: tl.tensor) -> tl.tensor:
    return tl.cast(value, tl.int64)


@triton.jit
def narrow(value: tl.tensor) -> tl.tensor:
    return tl.cast(value, tl.int32)


@triton.jit
def scratch() -> tl.tensor:
    """The address of the shared word through which one thread tells the rest.

    A program's threads never branch apart, so all find the same one. It fills 1 KiB, because Triton's own shared memory
    comes after it, and must keep that alignment for swizzled tiles.
    """
    assembly: tl.constexpr = "{ .shared .align 1024 .b8 peal_scratch[1024]; mov.u32 $0, peal_scratch; }"
    return tl.inline_asm_elementwise(assembly, "=r,r", [narrow(0)], dtype=tl.int32, is_pure=True, pack=1)
