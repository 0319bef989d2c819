"""Sources: the objects that read records inside the workers."""
