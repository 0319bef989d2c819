"""Observes the process and the machine: crashes, files read, imported modules, signals and limits."""
