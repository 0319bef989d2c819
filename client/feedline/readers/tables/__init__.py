"""Tables: CSV, JSON Lines, Parquet and Arrow. Each row is a dict."""

from feedline.readers.tables.readers import read_arrow, read_csv, read_jsonl, read_parquet

__all__ = ["read_arrow", "read_csv", "read_jsonl", "read_parquet"]
