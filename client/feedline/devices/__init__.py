"""`prefetch_to_device`: the copies that the trainer makes. A framework is imported only when it is named."""
