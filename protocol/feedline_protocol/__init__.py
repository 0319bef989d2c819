"""What crosses a process boundary: messages, payloads, elements and their layout in shared memory."""

__version__ = "0.1.0"
