"""Compiles the Triton functions for an H100, which needs no GPU."""

import importlib
import re
from pathlib import Path

import pytest
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

import peal
import peal.triton as pt


def compile_for_h100(kernel, pointers, constants, **options):
    kinds = {name: "constexpr" if name in constants else pointers.get(name, "i32") for name in kernel.arg_names}
    aligned = {(nth,): [["tt.divisibility", 16]] for nth, name in enumerate(kernel.arg_names) if name in pointers}
    source = triton.compiler.ASTSource(kernel, kinds, constants, aligned)
    return triton.compile(source, target=GPUTarget("cuda", 90, 32), options=options).asm


@triton.jit
def call(words, results, F: tl.constexpr, NAME: tl.constexpr):
    window, handle = pt.load_window(words), pt.load_handle(words + 6)
    if NAME == "put" or NAME == "get":
        result = F(handle, 0, handle, 8, 64)
    elif NAME == "put_signal":
        result = F(handle, 0, handle, 8, 64, handle, 0, pt.ADD, 1, flags=pt.DEFER)
    elif NAME == "signal_add" or NAME == "signal_set" or NAME == "flush" or NAME == "barrier":
        result = F(handle, 0, 1_000_000_000)
    elif NAME == "wait_signal":
        result = F(handle, 0, pt.GE, 1, 10_000_000_000)[1]
    elif NAME == "peer_pointer":
        result = F(handle, 0, 64)[1]
    elif NAME == "window_at" or NAME == "window_peer":
        result = F(window, 1)[0]
    elif NAME == "window_local":
        result = F(window)[0]
    else:
        result = F(window)
    tl.store(results, result)


@pytest.mark.parametrize("path_set", ["all", "nic", "mapped"])
@pytest.mark.parametrize("name", [name for name in pt.__all__ if name.islower() and not name.startswith("load_")])
def test_each_function_compiles(path_set, name):
    function = getattr(importlib.import_module(f"peal.triton.{path_set}"), name)
    compiled = compile_for_h100(call, {"words": "*i64", "results": "*i64"}, {"F": function, "NAME": name})
    assert "_end:" in compiled["ptx"] and compiled["cubin"]


def test_the_constants_are_the_headers():
    header = Path(peal.include_dir(), "peal.h").read_text()
    for name in set(filter(str.isupper, pt.__all__)) - {"ALL_CHANNELS"}:
        found = re.search(rf"\bPEAL_(?:CMP_|SIGNAL_OP_)?{name} (?:= )?(\d+)", header)
        assert int(found[1]) == getattr(pt, name).value, name


@pytest.mark.parametrize("is_mapped", [True, False])
def test_the_gemm_example_keeps_its_wide_stores(monkeypatch, is_mapped):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "examples/python")
    example = importlib.import_module("triton_gemm")
    pointers = {"a": "*fp16", "b": "*fp16", "outbox": "*fp16", "handles": "*i64", "statuses": "*i32"}
    constants = {"N": 1024, "K": 1024, "MAPPED": is_mapped}
    ptx = compile_for_h100(example.multiply_and_send, pointers, constants, **example.LAUNCH)["ptx"]
    assert "wgmma" in ptx and ptx.count("st.global.v4.b32") >= 8
