"""The kernels for Arm, under QEMU: a program without a C library reads its memory, runs them, and writes it back."""

import shutil
import subprocess

import llvmlite.binding as llvm
import numpy as np
import pytest

from jqops._backends.native import machine, runtime
from jqops._backends.native.memory import aligned
from jqops._backends.native.program import FIRST_BUFFER
from tests.backends.native import cases
from tests.support import slow

pytestmark = [slow, pytest.mark.usefixtures("quick_compiles")]
LINKER, QEMU = "aarch64-linux-gnu-ld", "qemu-aarch64"
READ, WRITE, EXIT = 63, 64, 93


def object_code(text, instructions):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    features = ",".join(f"+{name}" for name in instructions.features)
    target = llvm.Target.from_triple("aarch64-linux-gnu").create_target_machine("", features, codemodel="small")
    return target.emit_object(machine.optimized(text, target))


def start(program, starts, size):
    """The entry point. System calls are made by a function of three instructions, kept as data."""
    lines = [f"call i64 @system(i64 0, ptr @memory, i64 {size}, i64 {READ})"]
    tables = []
    for at, launch in enumerate(program.launches):
        words = ", ".join(f"i64 0, i64 {starts[base] + offset}" for base, offset in launch.operands)
        tables.append(f"@operands{at} = constant [{2 * len(launch.operands)} x i64] [{words}]")
        lines.append(f"call void @{launch.function}(ptr @bases, ptr @operands{at}, i64 0, i64 {launch.items})")
    lines += [f"call i64 @system(i64 {n}, ptr @memory, i64 {size}, i64 {call})" for n, call in ((1, WRITE), (0, EXIT))]
    move_x3_to_x8, trap, leave = 0xAA0303E8, 0xD4000001, 0xD65F03C0
    return "\n".join(
        [
            f'@system = constant [3 x i32] [i32 {move_x3_to_x8}, i32 {trap}, i32 {leave}], section ".text"',
            f"@memory = global [{size} x i8] zeroinitializer, align 64\n@bases = constant ptr @memory",
            *tables,
            "define void @_start() {",
            *lines,
            "unreachable\n}",
        ]
    )


@pytest.mark.parametrize("layer", cases.LAYERS, ids=lambda layer: layer.__name__)
def test_they_give_this_cpus_codes(layer, tmp_path):
    if not (shutil.which(LINKER) and shutil.which(QEMU)):
        pytest.skip("needs Debian's binutils-aarch64-linux-gnu and qemu-user")
    graph, x = cases.random_graph(layer, 200, "int8" if layer in cases.LAYERS[:7] else None)
    expected = sorted(y.tobytes() for y in cases.codes(graph(x)))
    for name, cpu in [("neon-dot", "neoverse-n1"), ("portable", "cortex-a53")][: 1 + (layer in cases.LAYERS[:3])]:
        program, types = cases.program_of(graph, x, machine.INSTRUCTION_SETS[name])
        sizes = [len(program.constants), program.scratch_bytes, x.nbytes, *(y.size * y.dtype.itemsize for y in types)]
        *starts, size = np.cumsum([0, *map(aligned, sizes)]).tolist()
        memory = np.zeros(size, np.uint8)
        memory[: sizes[0]], memory[starts[FIRST_BUFFER] :][: x.nbytes] = program.constants, x.ravel().view(np.uint8)
        memory.tofile(tmp_path / "before")
        (tmp_path / "a.o").write_bytes(object_code(program.text + start(program, starts, size), program.instructions))
        subprocess.run([LINKER, "a.o"], cwd=tmp_path, check=True)
        with open(tmp_path / "before") as before, open(tmp_path / "after", "w") as after:
            subprocess.run([QEMU, "-cpu", cpu, "a.out"], cwd=tmp_path, stdin=before, stdout=after, check=True)
        memory = (tmp_path / "after").read_bytes()
        assert sorted(memory[at : at + n] for at, n in [*zip(starts, sizes)][FIRST_BUFFER + 1 :]) == expected, name


def test_the_runtime_compiles():
    assert b"handler" in object_code(runtime.source(x86=False), machine.INSTRUCTION_SETS["portable"])
