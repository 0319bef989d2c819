"""DataLoader states that an earlier release saved."""

import gzip
import json
from pathlib import Path

import pytest
from released_loaders import LOADERS

import feedline as fl

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.mark.parametrize("name", LOADERS)
def test_a_saved_state_resumes_at_the_same_samples(name):
    path = Path(__file__).parent / "stored" / "loader-states" / f"{name}.json.gz"
    saved, loader = json.loads(gzip.decompress(path.read_bytes())), LOADERS[name]()
    loader.load_state_dict(saved["state"])
    assert [batch.tolist() for batch in loader] == saved["rest"]


def test_a_state_from_when_each_sample_was_seeded_resumes_at_the_same_samples():
    saved = json.loads((Path(__file__).parent / "stored" / "loader-state-random.json").read_text())
    loader = fl.torch.DataLoader(range(9), 2, shuffle=True)
    loader.load_state_dict(saved["state"])
    assert [batch.tolist() for batch in loader] == [samples for samples, _ in saved["rest"]]
