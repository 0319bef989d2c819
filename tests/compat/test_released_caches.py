"""Disk caches that an earlier release filled are found, and not filled again."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
STORED = HERE / "stored" / "caches" / "python-{}.{}".format(*sys.version_info)


def chunks_in(folder):
    return {path.relative_to(folder): path.stat().st_ino for path in folder.rglob("*.chunk")}


@pytest.mark.skipif(not STORED.exists(), reason="a cache's key holds the version of Python")
def test_stored_caches_are_hit(mode, tmp_path):
    project = shutil.copytree(HERE / "project", tmp_path / "project")
    caches = shutil.copytree(STORED, project / "caches")
    expected = json.loads((STORED / "expected.json").read_text())
    before = {name: chunks_in(caches / name) for name in expected}
    script = [sys.executable, HERE / "released_caches.py", mode]
    found = json.loads(subprocess.run(script, cwd=project, stdout=subprocess.PIPE, check=True).stdout)

    assert [name for name in expected if len(list((caches / name).iterdir())) != 1] == [], "filled anew"
    for name, stored in expected.items():
        elements = found[name]["elements"]
        assert found[name]["fingerprint"] == stored["fingerprint"], name
        if name.startswith("partial"):  # each element names the process that made it
            assert elements[:5] == stored["elements"], name
            assert sorted(n for n, _ in elements) == list(range(40) if name == "partial" else range(1, 40, 2))
        else:
            assert elements == stored["elements"], name
            assert chunks_in(caches / name) == before[name], name
