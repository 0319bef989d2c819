"""Every operator, reader and public name has the fingerprints that an earlier release gave it."""

import json
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

from feedline import stored_names

HERE = Path(__file__).parent
STORED = HERE / "stored" / "fingerprints" / "python-{}.{}.json".format(*sys.version_info)


@pytest.mark.skipif(not STORED.exists(), reason="a fingerprint holds the version of Python")
def test_fingerprints_are_those_of_the_release(tmp_path):
    project = shutil.copytree(HERE / "project", tmp_path / "project")
    found = json.loads(
        subprocess.check_output([sys.executable, HERE / "released_fingerprints.py"], cwd=project)
    )
    expected = json.loads(STORED.read_text())
    assert [name for name in expected if found[name] != expected[name]] == []


def test_each_stored_name_is_where_the_table_says():
    places = set(stored_names.table().current.values())
    assert [(module, name) for module, name in places if not hasattr(import_module(module), name)] == []
