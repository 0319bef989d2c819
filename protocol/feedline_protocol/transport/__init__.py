"""Messages, and how they and plans travel between processes."""
