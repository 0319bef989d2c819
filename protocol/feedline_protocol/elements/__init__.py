"""What an element is made of, and how elements become batches."""
