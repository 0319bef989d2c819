"""A built wheel is complete, and works away from the checkout."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGES = {
    "feedline": "client",
    "feedline_engine": "protocol",
    "feedline_protocol": "protocol",
    "feedline_server": "server",
}
SCRIPT = """
import sys
import feedline as fl

def origin(_):
    import feedline_server
    return feedline_server.__file__

assert fl.__file__.startswith(sys.argv[1]), fl.__file__
(in_worker,) = fl.Dataset.range(1).map(origin)
assert in_worker.startswith(sys.argv[1]), in_worker
print([batch.tolist() for batch in fl.Dataset.range(4).map(lambda n: n * n).batch(2)])
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder with the wheel unpacked in it, which is all that installing pure Python does."""
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=ROOT, check=True
    )
    (wheel,) = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "site")
    return folder / "site"


def test_the_wheel_has_the_packages_and_nothing_else(site):
    (metadata,) = site.glob("*.dist-info")
    assert {path.name for path in site.iterdir()} == {*PACKAGES, metadata.name}
    assert "feedline = feedline_server.cli:main" in (metadata / "entry_points.txt").read_text()
    for package, folder in PACKAGES.items():
        assert (site / package / "py.typed").is_file()
        for module in (ROOT / folder / package).rglob("*.py"):
            assert (site / module.relative_to(ROOT / folder)).is_file()


def test_the_wheel_serves_a_pipeline_from_another_folder(site, tmp_path, tmp_path_factory):
    address = tmp_path_factory.mktemp("socket") / "s"
    environment = {**os.environ, "PYTHONPATH": str(site), "FEEDLINE_ADDRESS": str(address)}

    def python(*arguments):
        command = [sys.executable, "-c", *arguments]
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True, timeout=60)

    feedline = "from feedline_server.cli import main; main()"
    python(feedline, "serve", "--detach", "--workers", "1")
    try:
        assert python(SCRIPT, site) == "[[0, 1], [4, 9]]\n"
    finally:
        python(feedline, "stop")
