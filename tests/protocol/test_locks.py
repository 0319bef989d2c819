"""A signal handler that raises leaves no lock held."""

import ast
import dis
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from time import sleep
from types import CodeType

import pytest

import feedline
import feedline_protocol
from feedline_protocol.locks import Lock


def interrupt(work, lock, seconds):
    """Call `work(lock)`, and raise KeyboardInterrupt in it after `seconds`."""
    gate, main = SimpleQueue(), threading.get_ident()

    def send():
        gate.get()
        sleep(seconds)
        signal.pthread_kill(main, signal.SIGUSR1)

    handler = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    sender = threading.Thread(target=send)
    sender.start()
    with suppress(KeyboardInterrupt):
        gate.put(None)
        work(lock)
    sender.join()
    signal.signal(signal.SIGUSR1, handler)


def is_free(lock):
    with ThreadPoolExecutor(1) as other_thread:
        return other_thread.submit(lock.acquire, blocking=False).result()


def use(lock):
    with lock:
        pass


def use_for_ever(lock):
    while True:
        use(lock)


@pytest.mark.parametrize("reentrant", [False, True])
def test_an_interrupt_at_any_moment_leaves_the_lock_free(reentrant):
    for _ in range(40):
        lock = Lock(reentrant)
        interrupt(use_for_ever, lock, 0.001)
        assert is_free(lock)


def test_an_interrupted_wait_leaves_the_lock_with_its_holder_and_usable():
    lock = Lock()
    with lock:
        interrupt(use, lock, 0.1)
        assert not is_free(lock)
    with lock:
        assert not is_free(lock)
    assert is_free(lock)


def unguarded_jumps(code):
    """Yield the line that a backward jump goes to, if no exception handler covers the jump."""
    covered = dis.Bytecode(code).exception_entries
    steps = {step.offset: step for step in dis.get_instructions(code)}
    for step in steps.values():
        if step.opname == "JUMP_BACKWARD" and not any(
            each.start <= step.offset < each.end for each in covered
        ):
            yield steps[step.argval].positions.lineno


def jumps_past_a_release(code, blocks):
    inside = [block for block in blocks if block.lineno > code.co_firstlineno]
    for line in filter(None, unguarded_jumps(code)):
        if any(block.lineno < line <= block.end_lineno for block in inside):
            yield f"{code.co_filename}:{line}"
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from jumps_past_a_release(constant, blocks)


@pytest.mark.parametrize("package", [feedline, feedline_protocol], ids=lambda package: package.__name__)
def test_no_loop_can_jump_past_the_release_of_a_lock(package):
    found = []
    for path in Path(package.__file__).parent.rglob("*.py"):
        tree = ast.parse(path.read_bytes())
        blocks = [
            node
            for node in ast.walk(tree)
            if isinstance(node, ast.With) and ast.unparse(node.items[0]).endswith(("lock", "_connecting"))
        ]
        if blocks:
            found += jumps_past_a_release(compile(tree, str(path), "exec"), blocks)
    assert found == []
