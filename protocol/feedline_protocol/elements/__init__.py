"""The structure of elements, and how elements become batches."""
