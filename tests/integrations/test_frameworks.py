"""Real training runs on two ranks, with Lightning, Hugging Face's Trainer and Accelerate."""

import pytest
from two_ranks import check_whole, launch

KINDS = ["loader", "tensors"]


@pytest.fixture(scope="module")
def lightning(shared_daemon, tmp_path_factory):
    return launch("lightning_rank.py", tmp_path_factory.mktemp("lightning"), shared_daemon)


@pytest.fixture(scope="module")
def hugging_face(shared_daemon, tmp_path_factory):
    return launch("hugging_face_rank.py", tmp_path_factory.mktemp("hugging-face"), shared_daemon)


@pytest.fixture(
    params=[f"{name} {kind}" for name in ("lightning", "trainer", "accelerate") for kind in KINDS]
    + ["lightning drawing"]
)
def ranks(request):
    name, kind = request.param.split()
    if name == "lightning":
        return [report[kind] for report in request.getfixturevalue("lightning")]
    return [report[request.param] for report in request.getfixturevalue("hugging_face")]


def test_feedline_loads_each_sample_once_an_epoch(ranks):
    check_whole([rank["whole"]["steps"] for rank in ranks])


def test_the_frameworks_checkpoints_resume_it(ranks):
    for rank in ranks:
        for name, (done, resumed) in rank["resumed"].items():
            assert resumed["steps"] == rank["whole"]["steps"][done:], name
            assert resumed["weight"] == pytest.approx(rank["whole"]["weight"]), name


def test_lightnings_ranks_draw_differently(lightning):
    first, second = ([step["draws"] for step in rank["drawing"]["whole"]["steps"]] for rank in lightning)
    assert not any(draws in second for draws in first)


def test_accelerates_own_prepare_warns(hugging_face):
    assert any("fl.torch.prepare" in text for text in hugging_face[0]["warnings"])
