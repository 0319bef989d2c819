"""The manual's examples give what it says, and its reference covers every public name."""

import doctest
import inspect
import json
import os
import re
import socket
import subprocess
from pathlib import Path

import numpy as np
import pytest

import feedline as fl
from support.service import run_trainer

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
PAGES = {str(page.relative_to(DOCS)): page.read_text(encoding="utf-8") for page in sorted(DOCS.rglob("*.md"))}


def blocks(text):
    return re.findall(r"^```(\w+)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def run_doctests(text, name):
    test = doctest.DocTestParser().get_doctest(
        text, {"fl": fl, "np": np, "Dataset": fl.Dataset}, name, None, 0
    )
    return doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test)


@pytest.mark.parametrize("page", [page for page in PAGES if page.startswith(("start/", "guides/"))])
def test_a_guides_programs_print_what_it_shows(page, request, tmp_path, monkeypatch):
    """A block whose first line is a file's name is saved as that file, and each `console` block is run."""
    if "$ feedline serve" in PAGES[page]:
        monkeypatch.setenv("FEEDLINE_ADDRESS", request.getfixturevalue("address"))
    else:
        request.getfixturevalue("daemon")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    settings = {"PET_MASTER_PORT": str(port), "PET_LOCAL_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    commands = 0
    for language, text in blocks(PAGES[page]):
        if named := re.match(r"# (\w+\.(py|yaml))\n", text):
            (tmp_path / named[1]).write_text(text)
        for step in text.split("$ ")[1:] if language == "console" else ():
            command, _, shown = step.partition("\n")
            done = subprocess.run(
                command, shell=True, cwd=tmp_path, env=os.environ | settings, capture_output=True, text=True
            )
            assert done.returncode == 0, done.stderr
            assert doctest.OutputChecker().check_output(shown, done.stdout, doctest.ELLIPSIS), done.stdout
            commands += 1
    assert commands


@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if "```pycon" in text])
def test_a_pages_sessions(mode, page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = "\n".join(text for language, text in blocks(PAGES[page]) if language == "pycon")
    failed, attempted = run_doctests(text, page)
    assert attempted and not failed


def test_the_worked_examples_of_sources_run(daemon, tmp_path):
    script = "".join(text for language, text in blocks(PAGES["reference/sources.md"]) if language == "python")
    assert run_trainer(script + "print(len(clips))", cwd=tmp_path) == "10\n"


ADD_THE_EXAMPLES = """
    import doctest, json, pathlib
    from feedline.dataset import transforms
    from feedline_engine.operators import mapping, ordering

    code = json.loads(pathlib.Path("blocks.json").read_text())
    fl.enable_debug_mode()
    for module, node, method in [(mapping, "Clip", "clip"), (ordering, "Reverse", "reverse")]:
        exec(code[node], vars(module))
        exec(code[method], scope := vars(transforms) | {node: getattr(module, node)})
        setattr(fl.Dataset, method, scope[method])
        doctest.run_docstring_examples(scope[method], {"Dataset": fl.Dataset})
    exec(code["IntegerLines"])
    fl.read_integers = read_integers
    exec(code["test_each_line_is_an_array"])
    test_each_line_is_an_array(None, pathlib.Path())
    test_a_bad_line_is_named(None, pathlib.Path())
"""


def test_the_examples_of_new_operators_and_readers_work(tmp_path):
    defined = {
        found[1]: text
        for _, text in blocks(PAGES["internals/extending.md"])
        if (found := re.search(r"^(?:class|def) (\w+)", text, re.MULTILINE))
    }
    (tmp_path / "blocks.json").write_text(json.dumps(defined))
    (tmp_path / "support").symlink_to(ROOT / "tests" / "support")
    assert run_trainer(ADD_THE_EXAMPLES, cwd=tmp_path) == ""  # A failed doctest prints.


def public_names():
    """Each public function and class, and the members that Feedline gives those classes."""
    found = {}
    for module in (fl, fl.ops, fl.vision, fl.torch):
        for name in module.__all__:
            if callable(value := getattr(module, name)):
                found[f"{module.__name__}.{name}"] = value
    for path, kind in list(found.items()):
        for base in reversed(getattr(kind, "__mro__", ())):
            for name, member in vars(base).items() if base.__module__.startswith("feedline") else ():
                if (
                    not name.startswith("_")
                    and hasattr(member, "__get__")
                    and not inspect.ismemberdescriptor(member)
                ):
                    found[f"{path}.{name}"] = getattr(kind, name)
    return found


PUBLIC = public_names()


def test_each_public_name_is_in_the_reference():
    listed = {name for text in PAGES.values() for name in re.findall(r"^::: (\S+)", text, re.MULTILINE)}
    assert [path for path in PUBLIC if not {path, path.rpartition(".")[0]} & listed] == []


def test_each_public_name_describes_its_arguments():
    missing = []
    for path, value in PUBLIC.items():
        text = inspect.getdoc(value) or ""
        arguments = (
            inspect.signature(value).parameters if callable(value) and not inspect.isclass(value) else ()
        )
        missing += [path] * (not text)
        described = re.findall(r"\w+", " ".join(["self", *re.findall(r"`[^`]+`|\w+:", text)]))
        missing += [f"{path}({name})" for name in arguments if name not in described]
    assert missing == []


def test_the_docstrings_examples(debug, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results = {path: run_doctests(inspect.getdoc(value) or "", path) for path, value in PUBLIC.items()}
    assert [path for path, result in results.items() if result.failed] == []
    assert sum(result.attempted for result in results.values()) > 50


def test_links_from_outside_the_site_lead_somewhere():
    """`make docs` checks the links within it."""
    broken = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("benchmarks/*.md"), *ROOT.glob("deploy/*.md")]:
        for path, anchor in re.findall(
            r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")
        ):
            target = page.parent / path if path else page
            text = target.read_text(encoding="utf-8") if target.is_file() else ""
            headings = [
                re.sub(r"[^\w\- ]", "", line.lower()) for line in re.findall(r"^#+ (.*)", text, re.MULTILINE)
            ]
            if not target.exists() or (
                anchor and anchor not in [line.replace(" ", "-") for line in headings]
            ):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_the_files_that_the_manual_names_exist():
    named = {
        path
        for text in PAGES.values()
        for path in re.findall(
            r"`((?:feedline\w*|client|server|protocol|tests|examples|benchmarks|deploy)/[\w./]+)`", text
        )
    }
    folders = [ROOT, ROOT / "client", ROOT / "server", ROOT / "protocol"]
    assert named and [path for path in named if not any((folder / path).exists() for folder in folders)] == []
