"""Every operator, by family. Importing this package makes them known to the plan codec."""

from feedline_protocol.operators import batching, mapping, ordering, reading, tuning

__all__ = ["batching", "mapping", "ordering", "reading", "tuning"]
