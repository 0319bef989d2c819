"""A daemon refuses peers that break the protocol, and other users, and goes on serving."""

import os
import socket
import struct
from contextlib import contextmanager
from dataclasses import replace

import msgpack
import numpy as np
import pytest
import zmq

import feedline as fl
from feedline import Dataset
from feedline.session import addresses
from feedline.session.connection import connection_to
from feedline.session.environment import current_environment
from feedline_engine.plan_codec import encode_plan
from feedline_protocol import codec, payloads
from feedline_protocol import messages as m
from feedline_protocol.control import Control
from feedline_protocol.errors import ProtocolError
from support.service import Daemon, run_trainer, wait_until

NOBODY = 65534
needs_root = pytest.mark.skipif(os.getuid() != 0, reason="only root can act as another user")


@pytest.fixture(scope="module")
def own_daemon():
    with Daemon(workers=1) as daemon:
        yield daemon


@pytest.fixture(autouse=True)
def guarded(own_daemon, monkeypatch):
    """A bystander reads across each test, and must get every element."""
    monkeypatch.setenv("FEEDLINE_ADDRESS", own_daemon.address)
    with Dataset.range(12).map(lambda n: np.full(50_000, n)).prefetch(2).iterator(0) as bystander:
        kept = next(bystander)
        yield own_daemon
        assert [(a.min(), a.max()) for a in [kept, *bystander]] == [(n, n) for n in range(12)]


@contextmanager
def peer(daemon, greets=True):
    with socket.socket(socket.AF_UNIX) as link:
        link.settimeout(20)
        link.connect(daemon.address)
        control = Control(link, "the daemon")
        if greets:
            control.ask(m.Hello(os.getpid()), m.Welcome)
        yield link, control


def refusal_text(link):
    received = bytearray()
    while data := link.recv(1 << 16):
        received += data
    refused, request = codec.take_frame(received)
    assert (type(refused), request, received) == (m.Refused, 0, b"")
    return refused.text


def framed(packed):
    return struct.pack("<IIH", len(packed) + 2, 1, codec.VERSION) + packed


def nested_extensions(depth):
    packed = msgpack.packb(0)
    for _ in range(depth):
        packed = msgpack.packb(msgpack.ExtType(3, b"\x92\x00" + packed))
    return packed


def with_deep_seeds():
    return b"\x95" + b"".join(map(msgpack.packb, ("Join", "a", ""))) + b"\x91" * 600 + b"\x00\x01"


BAD_FRAMES = {
    "noise": (framed(b"\xc1\xff\x00"), "malformed"),
    "empty": (struct.pack("<II", 0, 1), "version 0"),
    "oversized": (struct.pack("<II", 1 << 31, 1), "over the limit"),
    "no message": (framed(msgpack.packb([1, 2])), "malformed"),
    "unknown": (framed(msgpack.packb(["Nap"])), "malformed"),
    "too few fields": (framed(msgpack.packb(["Drop"])), "malformed"),
    "too many fields": (framed(msgpack.packb(["Drop", 1, 2])), "malformed"),
    "unknown extension": (framed(msgpack.packb(["Drop", msgpack.ExtType(9, b"\x92\0\0")])), "no extension 9"),
    "false length": (framed(b"\xdd\xff\xff\xff\xff"), "malformed"),
    "deep lists": (framed(b"\x91" * 1020 + b"\x00"), "malformed"),
    "deep lists, and more": (framed(b"\x91" * 1020 + b"\x00\x00"), "malformed"),
    "deep extensions": (framed(nested_extensions(2000)), "malformed"),
    "deep seeds": (framed(with_deep_seeds()), "Join.seeds"),
    "second hello": (codec.frame(m.Hello(1)), "may not send Hello"),
    "a worker's": (codec.frame(m.Reserve(1 << 40)), "may not send Reserve"),
    "a reply": (codec.frame(m.Accepted()), "may not send Accepted"),
    "text for bytes": (codec.frame(m.Upload(m.PickledPayload("text"))), "Upload.payload"),
    "number for bytes": (codec.frame(m.Upload(m.PickledPayload(5))), "Upload.payload"),
    "text for nested bytes": (codec.frame(m.Upload(m.PickledPayload("YQ=="))), "Upload.payload"),
    "a dict for a message": (codec.frame(m.Upload({"data": b""})), "Upload.payload"),
    "a message for a value": (codec.frame(m.Join("a", "", (m.Stop(),), 1)), "Join.seeds"),
    "a worker's result": (codec.frame(m.Done(1, 1)), "may not send Done"),
    "an array for a message": (codec.frame(m.Upload(np.arange(2))), "Upload.payload"),
    "a surrogate for a number": (codec.frame(m.Drop("\udcff")), "Drop.payload"),
    "no file": (codec.frame(m.Upload(m.PickledPayload(b"", ((0, 9),)))), "with a file"),
    "name": (codec.frame(m.Publish(5, (), (), None)), "Publish.name"),
    "payload": (codec.frame(m.Drop(10**6)), "does not hold"),
    "heap": (codec.frame(m.FetchFile(1)), "to this client"),
}


@pytest.mark.parametrize(("data", "reason"), BAD_FRAMES.values(), ids=BAD_FRAMES)
def test_a_bad_message_ends_only_its_connection(guarded, data, reason):
    with peer(guarded) as (link, _):
        link.sendall(data)
        assert reason in refusal_text(link)


def test_nothing_comes_before_hello_and_half_a_frame_holds_up_nobody(guarded):
    with peer(guarded, greets=False) as (silent, _), peer(guarded, greets=False) as (link, _):
        silent.sendall(codec.frame(m.Hello(1))[:-3])
        link.sendall(codec.frame(m.Stop(), 1))
        assert "must be Hello" in refusal_text(link)


def test_anothers_blocks_and_jobs_are_out_of_reach(guarded):
    blocks = [terms.block for terms in connection_to().leases._held.values()]
    (job,) = (job["id"] for job in guarded.status()["jobs"])
    for message in (m.Release((blocks[-1],)), m.FetchFile(blocks[-1]), m.Close(job, 9), m.Inspect(job)):
        with peer(guarded) as (link, _):
            link.sendall(codec.frame(message))
            assert "this client" in refusal_text(link)


def request_for(control, dataset):
    def upload(node):
        payload, _ = payloads.pack(payloads.pickle_parts(node.user))
        return control.ask(m.Upload(payload), m.Uploaded).payload

    return m.Open(encode_plan(dataset._prepared_plan(), upload), 0, current_environment(dataset._plan))


def with_fields(request, **values):
    *before, (name, inputs, payload, fields) = request.plan
    return replace(request, plan=(*before, (name, inputs, payload, fields | values)))


@pytest.mark.parametrize(
    ("dataset", "fields", "changes"),
    [
        (Dataset.range(9), {}, {"epoch": "0"}),
        (Dataset.range(9), {}, {"next_epoch_delay": float("nan")}),
        (Dataset.range(9), {}, {"environment": m.Environment("python", (), "/", {"A": 1}, {}, {})}),
        (Dataset.range(9), {"title": 5}, {}),
        (Dataset.range(9).batch(2), {"size": 2.5}, {}),
        (Dataset.range(9).shuffle(4), {"resume_state": 1}, {}),
        (Dataset.range(9).share("a"), {"timeout": "long"}, {}),
        (Dataset.range(9).with_options(fl.Options(seed=1)), {"values": {"autotune.ram_budget": "x"}}, {}),
    ],
)
def test_a_wrong_field_in_an_open_is_refused_at_once(guarded, dataset, fields, changes):
    with peer(guarded) as (_, control), pytest.raises(ProtocolError, match=r"cannot be|no field"):
        control.ask(replace(with_fields(request_for(control, dataset), **fields), **changes), m.Opened)


def test_huge_numbers_are_served_or_refused_by_name(guarded):
    endless, vast = Dataset.range(5).repeat(), Dataset.range(2**60)
    for dataset in (
        vast.batch(2**31),
        vast.batch(2**16).batch(2**16),
        endless.shuffle(2**40),
    ):
        with pytest.raises(fl.PipelineError, match="elements at once, and the limit is"):
            next(iter(dataset))
    with peer(guarded) as (_, control), pytest.raises(fl.PipelineError, match="the epoch is"):
        control.ask(replace(request_for(control, vast), epoch=2**64 - 1), m.Opened)
    assert next(vast.skip(2**59).prefetch(2**60).iterator(0)) == 2**59
    assert 0 <= next(vast.shuffle(seed=0).iterator(0)) < 2**60
    assert sorted(next(Dataset.range(3).shuffle(2**60).batch(2**60).iterator(0))) == [0, 1, 2]


@pytest.mark.parametrize("position", [2**40, 2**61])
def test_a_far_position_holds_up_nobody(guarded, position):
    endless = Dataset.range(5).repeat()
    for dataset in (endless.batch(2), endless.shuffle(4, seed=0), endless.filter(bool)):
        with peer(guarded) as (_, control):
            try:
                control.ask(replace(request_for(control, dataset), position=position), m.Opened)
            except fl.FeedlineError as error:
                assert "lost" not in str(error) and "does not answer" not in str(error)
            assert guarded.status()["pid"] == guarded.pid


def test_a_pipeline_of_the_greatest_depth_travels():
    dataset = Dataset.range(3).filter(lambda n: True)
    for _ in range(190):
        dataset = dataset.map(abs)
    assert list(dataset.iterator(0)) == [0, 1, 2]


def test_a_stranger_on_the_data_socket_is_neither_a_worker_nor_an_iterator(guarded, gate):
    iterator = Dataset.range(3).map(gate.pause_at(0)).iterator(0)
    gate.wait_for_holder()
    job = max(job["id"] for job in guarded.status()["jobs"])
    names = [b"j%d" % job, b"j", b"w" + b"9" * 200, *(b"w%d" % number for number in range(3, 6))]
    forged = [codec.encode(message) for message in (m.Credit(99), m.Done(1, 1), m.Ready(), m.Stop())]
    with zmq.Context() as context:  # leaving it waits until all is sent
        for name in names:
            with context.socket(zmq.DEALER) as stranger:
                stranger.routing_id = name
                stranger.connect(codec.data_endpoint(guarded.address))
                for data in (*forged, b"", b"\xff" * 99):
                    stranger.send(data)
    guarded.status()
    gate.open()
    assert list(iterator) == [0, 1, 2]


def test_an_iterator_that_sends_nonsense_hurts_nobody(guarded):
    with peer(guarded) as (_, control), zmq.Context() as context, context.socket(zmq.DEALER) as channel:
        channel.routing_id = control.ask(request_for(control, Dataset.range(1)), m.Opened).token
        channel.rcvtimeo, channel.linger = 20_000, 0
        channel.connect(codec.data_endpoint(guarded.address))
        channel.send_multipart([b"\x02\x00" + nested_extensions(2000), b"more"])
        channel.send_multipart([b"", channel.routing_id])
        channel.send(channel.routing_id)
        for message in (m.Credit("1", 0), m.Credit(2, np.arange(2)), m.Done(1, 1), m.Credit(2**63)):
            channel.send(codec.encode(message))
        assert isinstance(codec.decode(channel.recv()), m.Delivery)
    wait_until(lambda: len(guarded.status()["jobs"]) == 1)


@needs_root
def test_another_user_is_refused_on_both_sides(guarded):
    script = f"""
        import socket
        from feedline_protocol import codec
        address, connect = os.environ["FEEDLINE_ADDRESS"], fl.connect

        def try_as_nobody():
            os.seteuid({NOBODY})
            os.setresuid({NOBODY}, {NOBODY}, 0)
            try:
                connect()
            except fl.DaemonError as error:
                print(error)

        try_as_nobody()
        os.setresuid(0, 0, 0)
        os.chmod(os.path.dirname(address), 0o755)
        os.chmod(address, 0o777)
        try_as_nobody()
        with socket.socket(socket.AF_UNIX) as link:
            link.connect(address)
            print(codec.take_frame(bytearray(link.recv(999)))[0].text)
    """
    modes = [os.stat(guarded.address + suffix).st_mode & 0o077 for suffix in ("", ".z", ".lock")]
    by_mode, by_trainer, by_daemon = run_trainer(script).splitlines()
    assert modes == [0, 0, 0]
    assert "may not open" in by_mode
    assert f"the daemon at {guarded.address} is another user's" in by_trainer
    assert "this daemon is another user's" in by_daemon


@pytest.mark.parametrize("owner", [pytest.param(NOBODY, marks=needs_root), None])
def test_a_folder_that_another_user_controls_is_refused_on_both_sides(address, owner):
    folder = os.path.dirname(address)
    os.chown(folder, owner, -1) if owner else os.chmod(folder, 0o777)
    for attempt in (fl.connect, addresses.start_daemon):
        with pytest.raises(fl.DaemonError, match="cannot be trusted"):
            attempt(address)
    assert os.listdir(folder) == []
