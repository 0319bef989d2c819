"""An iterator's state: what it holds, whether it fits a pipeline, and how ranks' states are joined.

docs/internals/checkpoint-format.md describes the format. `feedline_engine.resume` works out the positions in it.
"""

from feedline.checkpoint.recording import merge_states

__all__ = ["merge_states"]
