"""For gdb: steps through `tour`, and saves the registers, stack and backtrace at each instruction."""

import gzip
import json
import re
import subprocess

import gdb

X86_64 = "rax rdx rcx rbx rsi rdi rbp rsp r8 r9 r10 r11 r12 r13 r14 r15".split()
AARCH64 = [f"x{number}" for number in range(31)] + ["sp"]


def value(expression: str) -> int:
    return int(gdb.parse_and_eval(f"(unsigned long long) {expression}"))


def mapping(file: str, symbol: str) -> dict[str, object]:
    """Both files start with their code, at address and offset 0."""
    text = subprocess.check_output(["readelf", "-Wlns", file], text=True)
    start = value(f"&{symbol}") - int(re.findall(rf": (\w+) .* {symbol}\n", text)[0], 16)
    size = int(re.findall(r"(0x\w+) R E", text)[0], 16)
    build_id = re.findall(r"Build ID: (\w+)", text)[0]
    return {"file": file, "build_id": build_id, "start": start, "end": start + size}


def function(address: int) -> str:
    name = gdb.execute(f"info symbol {address}", to_string=True).split()[0]
    # Aliases that gcc makes for its own use.
    return name.removesuffix(".localalias")


def step(top: int) -> dict[str, object]:
    frame = gdb.newest_frame()
    names = AARCH64 if "aarch64" in frame.architecture().name() else X86_64
    frames = []
    while frame is not None:
        frames.append(frame.pc())
        frame = frame.older()
    inside = [frames[0]] + [address - 1 for address in frames[1:]]
    stack = b"" if value("$sp") == top else bytes(memory(value("$sp"), top - value("$sp")))
    return {
        "registers": [value(f"${name}") for name in names],
        "stack": list(stack),
        "frames": frames,
        "names": ";".join(function(address) for address in reversed(inside)),
    }


memory = gdb.selected_inferior().read_memory
gdb.execute("set backtrace past-main on")
maps = [mapping("tour", "main"), mapping("libtour.so", "run_shares")]
stack_top = value("$sp")
steps = []
while gdb.selected_inferior().pid != 0:
    steps.append(step(stack_top))
    gdb.execute("stepi", to_string=True)
with gzip.GzipFile("steps.json.gz", "w", mtime=0) as out:
    out.write(json.dumps({"maps": maps, "steps": steps}).encode())
