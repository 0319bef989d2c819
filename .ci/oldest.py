"""Print pip constraints that hold each of Feedline's dependencies at its declared lower bound."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = [
    listed for name, listed in project["optional-dependencies"].items() if name not in ("dev", "integrations")
]
for requirement in (each for listed in [project["dependencies"], *extras] for each in listed):
    if bounded := re.match(r"([\w.-]+)>=([\w.]+)", requirement):
        print(f"{bounded[1]}=={bounded[2]}")
