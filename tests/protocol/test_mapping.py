"""Files in shared memory."""

import os

from feedline_protocol.shm.mapping import create_memory_file


def test_a_file_is_in_memory_under_a_python_without_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    descriptor = create_memory_file("block")
    try:
        assert os.readlink(f"/proc/self/fd/{descriptor}").startswith("/memfd:feedline-block")
        assert not os.get_inheritable(descriptor)
    finally:
        os.close(descriptor)
