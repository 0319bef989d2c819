"""What users are told of a pipeline: its stages, its costs and its bottleneck."""
