"""What a pipeline means: its plan, its operators, and how references to elements become values."""
