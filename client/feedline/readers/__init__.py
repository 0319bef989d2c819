"""File formats. Each `read_` function makes a Dataset from a source that runs in the workers."""
