"""What the wheel carries, the examples and the manual."""

import importlib.metadata
import re
import subprocess
from pathlib import Path

import pytest

import peal

ROOT = Path(__file__).parents[3]
BLOCKS = [
    block
    for page in ("README.md", "docs/python.md")
    for block in re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)
]


def test_it_requires_only_numpy_and_is_typed():
    assert [re.match(r"\w+", it)[0] for it in importlib.metadata.requires("peal")] == ["numpy"]
    assert all(Path(peal.__file__).with_name(name).is_file() for name in ("py.typed", "_core.pyi", "_core.abi3.so"))


def test_a_c_program_builds_against_it_and_agrees_on_handles_and_statuses(tmp_path):
    source = """#include <peal.h>
        #include <stdio.h>
        int main(void) {
            printf("%zu %zu %d %s", sizeof(peal_local_t), sizeof(peal_window_t), PEAL_PEER_LOST, peal_status_string(6));
        }"""
    flags = [f"-I{peal.include_dir()}", f"-L{peal.library_dir()}", f"-Wl,-rpath,{peal.library_dir()}", "-lpeal"]
    subprocess.run(["cc", "-xc", "-", *flags, "-o", tmp_path / "program"], input=source, text=True, check=True)
    with peal.Group(lambda mine: [mine], rank=0, size=1) as group:
        window = group.window(8)
        expected = f"{window.local.handle.nbytes} {window.handle.nbytes} {peal.PeerLostError.status} timed out"
    assert subprocess.check_output(tmp_path / "program", text=True) == expected


def test_the_command_reports_a_mistake(python):
    command = python("-m", "peal", "dem")
    assert "demo" in command.communicate()[1] and command.returncode == 2


def test_decode_pulls_from_prefill(python, tmp_path):
    decode, prefill = (python(ROOT / f"examples/python/{it}.py", tmp_path / "offer") for it in ("decode", "prefill"))
    output, errors = decode.communicate(timeout=60)
    assert output.count("by tcp") == 8 and "\n0 words are wrong" in output, errors
    assert prefill.communicate(timeout=60)[0].count("decode has pulled") == 8 and prefill.returncode == 0


@pytest.mark.parametrize("block", BLOCKS)
def test_the_manuals_code_compiles_and_runs_if_it_needs_no_gpu(block):
    code = compile(block, "the manual", "exec")
    if "import peal\n" in block and not re.search("torch|triton|cupy", block):
        exec(code, {})
