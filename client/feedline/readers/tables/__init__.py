"""Tables: CSV, JSON Lines and Parquet. Each row is a dict."""

from feedline.readers.tables.readers import read_csv, read_jsonl, read_parquet

__all__ = ["read_csv", "read_jsonl", "read_parquet"]
