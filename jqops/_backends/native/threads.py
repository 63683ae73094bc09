"""Shares a kernel's items among XLA's threads, as LLVM functions.

Waking a thread takes longer than many a layer, so a helper is woken once and then spins between kernels. The caller
takes items too, and never waits for a helper that has not claimed one. One call at a time has the helpers; any other
runs on its own thread alone.
"""

from __future__ import annotations

from .code import Code, Index, Register, as_register, literal

MOST_THREADS = 64
_LINE = 128
_STATE = Register("@state", "ptr")
STATE = f"@state = internal global [{(3 + 2 * MOST_THREADS) * _LINE} x i8] zeroinitializer, align {_LINE}"
# Offsets in the state. What different threads write lies on different cache lines.
_EPOCH, PATIENCE, _THREADS, _CHUNKS, _ITEMS, _FUNCTION, _FIRST, _SECOND = range(0, 64, 8)
OWNED, _DONE, _QUEUES, _AWAKE = (line * _LINE for line in (1, 2, 3, 3 + MOST_THREADS))


def field(code: Code, offset: int, thread: Index = 0) -> Register:
    return code.at(_STATE, (thread, _LINE), (offset, 1))


def read(code: Code, pointer: Register) -> Register:
    return code.emit(f"load atomic i64, {pointer} acquire, align 8", "i64")


def write(code: Code, pointer: Register, value: Index) -> None:
    code.do(f"store atomic {as_register(value)}, {pointer} release, align 8")


def change(code: Code, how: str, pointer: Register, value: Index) -> Register:
    """The value before."""
    return code.emit(f"atomicrmw {how} {pointer}, {as_register(value)} acq_rel", "i64")


def _relax(code: Code, x86: bool) -> None:
    if x86:
        code.call("@llvm.x86.sse2.pause", "void", 0)


def _drain() -> str:
    """Runs chunks until none is left: first the thread's own, whose data its cache is likely to hold."""
    code, thread = Code(), Register("%thread", "i64")
    threads = read(code, field(code, _THREADS))
    with code.loop(threads) as turn, code.repeat() as while_:
        queue = code.binary("urem", code.binary("add", thread, turn), threads)
        left = code.variable(read(code, pointer := field(code, _QUEUES, queue)))
        with code.when(code.binary("icmp sgt", left.get(), 0)):
            left.set(change(code, "sub", pointer, 1))
        with code.when(code.binary("icmp sgt", left.get(), 0)):
            # The job is read only now: it stays until the chunk that was just claimed is done.
            count, chunks, items = (read(code, field(code, each)) for each in (_THREADS, _CHUNKS, _ITEMS))
            chunk = code.binary("sub", code.binary("mul", code.binary("add", queue, 1), chunks), left.get())
            total = code.binary("mul", count, chunks)
            begin, end = (
                code.binary("udiv", code.binary("mul", code.binary("add", chunk, n), items), total) for n in (0, 1)
            )
            with code.when(code.binary("icmp ult", begin, end)):
                function, *arguments = (code.load(field(code, each), "ptr") for each in (_FUNCTION, _FIRST, _SECOND))
                code.call(function.name, "void", 0, *arguments, begin, end)
            change(code, "add", field(code, _DONE), 1)
        while_.append(code.binary("icmp sgt", left.get(), 1))
    return code.text("internal void @drain(i64 %thread)")


def _help(code: Code, x86: bool) -> str:
    thread = code.cast("ptrtoint", Register("%data", "ptr"), "i64")
    seen, idle = code.variable(literal(0)), code.variable(literal(0))
    with code.repeat() as while_:
        epoch = read(code, field(code, _EPOCH))
        with code.when(code.binary("icmp ne", epoch, seen.get())):
            code.call("@drain", "void", 0, thread)
            seen.set(epoch)
            idle.set(literal(0))
        _relax(code, x86)
        idle.set(code.binary("add", idle.get(), 1))
        while_.append(code.binary("icmp ult", idle.get(), read(code, field(code, PATIENCE))))
    write(code, field(code, _AWAKE, thread), 0)
    return code.text("void @help(ptr %data)")


def _share(code: Code, x86: bool) -> str:
    """Calls function(first, second, begin, end) over all the items, in `chunks` parts for each of several threads."""
    threads, chunks, items = (Register(name, "i64") for name in ("%threads", "%chunks", "%items"))
    for offset, name in ((_FUNCTION, "%function"), (_FIRST, "%first"), (_SECOND, "%second")):
        code.store(field(code, offset), Register(name, "ptr"))
    for offset, value in ((_THREADS, threads), (_CHUNKS, chunks), (_ITEMS, items), (_DONE, literal(0))):
        write(code, field(code, offset), value)
    with code.loop(threads) as thread:
        write(code, field(code, _QUEUES, thread), chunks)
    write(code, field(code, _EPOCH), code.binary("add", read(code, field(code, _EPOCH)), 1))
    with code.loop(threads, 1) as thread, code.when(code.binary("icmp eq", read(code, field(code, _AWAKE, thread)), 0)):
        write(code, field(code, _AWAKE, thread), 1)
        data = code.cast("inttoptr", as_register(thread), "ptr")
        with code.when(code.call("@schedule", "i1", 0, Register("%frame", "ptr"), Register("@help", "ptr"), data)):
            write(code, field(code, _AWAKE, thread), 0)
    code.call("@drain", "void", 0, literal(0))
    with code.repeat() as while_:
        _relax(code, x86)
        while_.append(code.binary("icmp ult", read(code, field(code, _DONE)), code.binary("mul", threads, chunks)))
    parameters = "ptr %frame, i64 %threads, i64 %chunks, ptr %function, ptr %first, ptr %second, i64 %items"
    return code.text(f"internal void @share({parameters})")


def _spin(code: Code, x86: bool) -> str:
    """As many idle turns as a helper's, to be timed."""
    with code.loop(Register("%turns", "i64")):
        read(code, field(code, _EPOCH))
        _relax(code, x86)
    return code.text("void @spin(i64 %turns)")


def functions(x86: bool) -> tuple[list[str], set[str]]:
    """The definitions, which need a `@schedule` that says whether it failed, and their declarations."""
    codes = [Code() for _ in range(3)]
    texts = [define(code, x86) for define, code in zip((_help, _share, _spin), codes)]
    return [STATE, _drain(), *texts], codes[0].declarations
