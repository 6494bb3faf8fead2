"""Disassembles NVIDIA and AMD kernels, finds their main loops and counts their instructions."""

import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

# Instructions by address.
Code = dict[int, str]

_IN_WHEELS = (found for path in sys.path for found in Path(path).glob("nvidia/*/bin/nvdisasm"))
NVDISASM = next(map(str, _IN_WHEELS), None) or shutil.which("nvdisasm")
OBJDUMP = shutil.which("llvm-objdump-22") or shutil.which("llvm-objdump")

_EM_AMDGPU = 224
_MATRIX = r"v_mfma|v_wmma|[HIQ]G?MMA"
# What never goes on to the next instruction.
_LEAVES = r"s_branch|s_endpgm|BRA [+-]|EXIT$|RET"


def disassemble(binary: bytes) -> Code:
    """The code of a cubin or an AMD code object. SASS's labels become distances in bytes."""
    amd = binary[18] == _EM_AMDGPU
    program = OBJDUMP if amd else NVDISASM
    if program is None:
        missing = "llvm-objdump" if amd else "nvdisasm (pip install nvidia-cuda-nvdisasm)"
        raise FileNotFoundError(f"{missing} is not installed")
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(binary)
        flags = ["-d"] if amd else ["--print-code", "--no-dataflow"]
        text = subprocess.check_output([program, *flags, file.name], text=True)
    if amd:
        found = re.findall(r"^\t(.*?)\s*// ([0-9A-F]+):", text, re.MULTILINE)
        return {int(address, 16): line for line, address in found}

    labels = dict(re.findall(r"^(\S+):(?=[^/]*/\*([0-9a-f]+)\*/)", text, re.MULTILINE))
    code = {}
    for address, line in re.findall(r"/\*([0-9a-f]+)\*/\s+(.*?)\s*;", text):
        at = int(address, 16)
        if (label := re.search(r"`\((\S+)\)", line)) and label[1] in labels:
            line = line.replace(label[0], f"{int(labels[label[1]], 16) - at:+}")
        code[at] = " ".join(line.split())
    return code


def opcode(line: str) -> str:
    """With its modifiers, and without a predicate."""
    return line.split()[line.startswith("@")]


def mnemonics(lines: Iterable[str], pattern: str = "") -> Counter[str]:
    """How often each opcode that starts with `pattern` occurs."""
    return Counter(name for name in map(opcode, lines) if re.match(pattern, name))


def _branch_target(at: int, line: str) -> int | None:
    if found := re.fullmatch(r"s_c?branch\w* (\d+)", line):
        words = int(found[1])
        return at + 4 + 4 * (words - 65536 * (words >= 32768))
    if found := re.search(r"\bBRA\b.* ([+-]\d+)$", line):
        return at + int(found[1])
    return None


def _loops(code: Code) -> list[range]:
    """The addresses of each loop, inner ones first."""
    targets = {at: _branch_target(at, line) for at, line in code.items()}
    following = dict(zip(code, list(code)[1:], strict=False))

    def is_closed(span: range) -> bool:
        """Not so for a slow path that lies after the kernel's end and jumps back into it."""
        reached: set[int | None] = {span[0]}
        for at in code:
            if at in span and at in reached:
                reached |= {targets[at], None if re.match(_LEAVES, code[at]) else following.get(at)}
        return span[-1] in reached

    spans = [range(to, at + 1) for at, to in targets.items() if to is not None and to < at]
    return sorted(filter(is_closed, spans), key=len)


def main_loop(code: Code) -> list[str]:
    """The innermost loop around the first matrix instruction that is in one.

    Failing that, the loop with the most instructions outside its inner loops. There may be none.
    """
    loops = _loops(code)
    innermost = {at: loop for loop in reversed(loops) for at in code if at in loop}
    if not innermost:
        return []
    mmas = [at for at in innermost if re.match(_MATRIX, opcode(code[at]))]
    main = innermost[min(mmas)] if mmas else Counter(innermost.values()).most_common()[0][0]
    return [line for at, line in code.items() if at in main]
