"""Pipelines written in YAML.

`parsing` turns bytes into a `tree` that remembers its lines, and `params` fills in `${...}`. `building` then
calls the operators that `catalog` finds, and `values` reads each argument as its annotation asks.
"""
