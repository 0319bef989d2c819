"""`prefetch_to_device`: copying batches to a device. A framework is imported only when its device is named."""
