"""The thin shell around the coordinator: sockets, processes and files, on uvloop."""
