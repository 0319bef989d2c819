"""Reading a dataset: the iterator, its epoch, and the checks between ranks."""
