import json
from itertools import islice

import pytest
from released_shuffles import PIPELINES, STORED

from feedline.checkpoint.outline import PYTHON
from support.compare import plain


@pytest.mark.parametrize("name", PIPELINES)
@pytest.mark.parametrize("version", ["state-1", "state-2"])
def test_an_epoch_goes_on_in_the_order_in_which_it_began(mode, version, name):
    stored = json.loads((STORED / f"{version}.json").read_text())[name]
    if name != "filtered" and stored["state"]["python"] != PYTHON:
        pytest.skip("a custom source's bytecode is compared, and differs in this Python")
    with PIPELINES[name]().iterator(state=stored["state"]) as iterator:
        found, state = plain(islice(iterator, 5)), iterator.state_dict()
    assert found + plain(PIPELINES[name]().iterator(state=state)) == stored["rest"]


@pytest.mark.parametrize("name", ["fixed", "filtered", "cached"])
def test_orders_that_users_rely_on_are_unchanged(debug, name, tmp_path):
    stored = json.loads((STORED / "state-1.json").read_text())["streamed" if name == "cached" else name]
    dataset = PIPELINES["streamed"]().cache(tmp_path) if name == "cached" else PIPELINES[name]()
    assert plain(dataset.iterator(0)) == stored["first"] + stored["rest"]
