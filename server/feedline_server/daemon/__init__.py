"""The I/O around the coordinator: sockets, processes and files, on uvloop."""
