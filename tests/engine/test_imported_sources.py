"""Which of the user's modules a process is known to have imported."""

import sys
from importlib.util import module_from_spec, spec_from_file_location

from feedline_engine.process.modules import imported_sources


def test_a_module_with_the_id_of_a_removed_one_is_noticed(tmp_path, monkeypatch):
    first, second = (spec_from_file_location(name, tmp_path / f"{name}.py") for name in ("first", "second"))
    module = module_from_spec(first)
    monkeypatch.setitem(sys.modules, "first", module)
    assert first.origin in imported_sources()

    # Python often puts a new module where a freed one was. Using one object for both makes that certain.
    del sys.modules["first"]
    module.__spec__ = second
    monkeypatch.setitem(sys.modules, "second", module)
    assert second.origin in imported_sources()
