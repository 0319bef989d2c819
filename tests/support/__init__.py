"""What the tests share: daemons, gates, random pipelines and comparisons."""
