import re
from pathlib import Path

from support.service import run_trainer


def test_the_worked_examples_run(daemon, tmp_path):
    page = Path(__file__).parents[2].joinpath("docs", "sources.md").read_text()
    script = "".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    assert run_trainer(script + "print(len(clips))", cwd=tmp_path) == "10\n"
