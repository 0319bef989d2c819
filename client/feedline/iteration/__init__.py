"""Reading a dataset: the iterator, its epoch, the count of epochs, and the check that ranks agree on it."""
