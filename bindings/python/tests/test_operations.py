import logging
import math
import pickle

import numpy as np
import pytest

import peal


def test_a_put_arrives_before_its_signal(pair):
    sent = np.arange(1000, dtype=np.float32)
    pair.to_data.put(pair.sender.register(sent), 64, signal=peal.Signal(pair.to_signals, 8, 5, "set"))
    assert pair.signals.wait_signal(5, offset=8, compare="==") == 5
    assert np.array_equal(pair.data.tensor(np.float32, 1000, offset=64), sent)
    assert not pair.data.tensor()[:64].any() and not pair.data.tensor()[4064:].any()


def test_a_slice_of_a_region_and_an_unregistered_array_are_sources(pair):
    whole = np.arange(100, dtype=np.uint8)
    with pair.sender.register(whole):
        pair.to_data.put(whole[10:20], src_offset=2)
    pair.to_data.put(b"abc", 8)
    pair.to_data.put(whole[:0], signal=pair.to_signals)
    pair.signals.wait_signal(1)
    assert bytes(pair.data.tensor()[:12]) == bytes(range(12, 20)) + b"abc\0"


def test_a_get_fills_its_tensor(pair):
    pair.data.tensor()[:] = np.arange(1 << 16) % 251
    registered, bare = np.zeros(10, np.uint8), bytearray(4)
    pair.to_data.get(pair.sender.register(registered), 300, dst_offset=8).wait()
    pair.to_data.get(bare, 1)
    assert (registered.tolist(), list(bare)) == ([0] * 8 + [49, 50], [1, 2, 3, 4])


def test_signals_and_atomics(pair):
    pair.to_signals.signal(7, offset=16)
    pair.to_signals.signal(-2, offset=16)
    assert pair.to_signals.fetch_add(10, offset=16) == 5
    assert [pair.to_signals.compare_swap(old, 99, offset=16) for old in (14, 15)] == [15, 15]
    pair.connection.flush()
    assert pair.signals.read_signal(16) == 99


def test_each_counted_wait_takes_one_step(pair):
    pair.to_signals.signal(4)
    pair.signals.wait_count(2), pair.signals.wait_count(2)
    with pytest.raises(peal.TimedOutError):
        pair.signals.wait_count(2, timeout=0.01)
    assert pair.signals.read_signal(8) == 4


def test_lists_come_before_their_notifications(pair):
    pages = np.arange(16 * 256, dtype=np.uint32).reshape(16, 256)
    region, order = pair.sender.register(pages), np.array([5, 0, 9])
    request = pair.to_data.put_list(region, [0, 1024, 2048], order * 1024, 1024, notification="thé")
    request.wait()
    assert pair.receiver.notifications() == [("sender", pair.sender.id, "thé".encode())]
    assert np.array_equal(pair.data.tensor(np.uint32, (3, 256)), pages[order])
    assert request.stats()[:2] == (3072, 3)
    pair.to_data.get_list(pages[15], [1024, 0], [0, 4], [4, 8]).wait()
    assert pages[15, :4].tolist() == [0, 1280, 1281, 15 * 256 + 3]


def test_prepared_lists_span_regions_and_go_both_ways(pair):
    layers = [np.full((4, 128), fill, np.uint8) + np.arange(4, dtype=np.uint8)[:, None] for fill in (10, 20)]
    ours = peal.PreparedList(*((pair.sender.register(layer), np.arange(4) * 128, 128) for layer in layers))
    theirs = peal.PreparedList((pair.to_data, range(0, 1024, 128), 128))
    theirs.transfer([0, 7], ours, np.array([6, 1], np.int32), signal=pair.to_signals)
    pair.signals.wait_signal(1)
    assert pair.data.tensor(shape=(8, 128))[:, -1].tolist() == [22, 0, 0, 0, 0, 0, 0, 11]
    ours.transfer([0], theirs, [0]).wait()
    assert (len(ours), layers[0][0].tolist()) == (8, [22] * 128)


def test_more_requests_than_the_limit_can_be_kept(pair):
    region = pair.sender.alloc(8)
    requests = [pair.to_data.put(region) for _ in range(10)]
    for _ in range(1500):
        requests.append(pair.to_data.get(region))
        assert peal.wait_any(requests[-1:]).done()


def test_only_a_mapped_import_is_a_tensor(pair):
    if pair.path != "mapped":
        with pytest.raises(peal.NotMappedError, match="PEAL_MAPPED"):
            pair.to_data.tensor()
        return
    pair.to_data.tensor(np.int16, (2, 2))[1, 0] = -3
    assert np.from_dlpack(pair.data).view(np.int16)[2] == -3


def test_a_timeout_has_the_diagnosis_and_leaves_one_record(pair):
    pair.to_signals.signal(3, offset=8)
    with pytest.raises(TimeoutError, match=r"offset 8.*\b4\b.*\b3\b") as raised:
        pair.signals.wait_signal(4, offset=8, timeout=0.2)
    assert type(pickle.loads(pickle.dumps(raised.value))) is peal.TimedOutError
    assert pair.receiver.diagnose().count("offset 8") == 1


def test_peers_counters_and_eviction(pair):
    pair.to_data.put(bytes(100), channel=2)
    pair.connection.flush(timeout=math.inf)
    assert pair.sender.counters()["peers"][0]["channels"][2]["bytes"] == 100
    [peer] = pair.receiver.peers()
    pair.receiver.evict(peer)
    assert (peer.name, peer.id) == ("sender", pair.sender.id)
    with pytest.raises(peal.Error, match="evicted"):
        pair.sender.connect(pair.receiver.address)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda p: p.to_data.put(np.ones((4, 4))[:, :2]), ValueError, "not contiguous"),
        (lambda p: p.to_data.put(np.ones(4), nbytes=33), peal.OutOfRangeError, "tensor is too short"),
        (lambda p: p.to_data.put(np.ones(8193)), peal.OutOfRangeError, "peer's region is too short"),
        (lambda p: p.to_data.put(np.ones(4), -8), peal.OutOfRangeError, "offset"),
        (lambda p: p.to_data.put([1, 2]), TypeError, "list has none"),
        (lambda p: p.to_data.put(np.ones(4), channel=8), peal.BadChannelError, "channel"),
        (lambda p: p.to_data.put(np.ones(4), signal=peal.Signal(p.to_signals, 4)), peal.MisalignedError, "8"),
        (lambda p: p.to_data.put(np.ones(4), signal=p.signals), TypeError, "Import"),
        (lambda p: p.to_data.put(np.ones(4), stream=0), ValueError, "no GPU"),
        (lambda p: p.to_data.get(b"abc"), ValueError, "read-only"),
        (lambda p: p.sender.register(b"abc").key, ValueError, "read-only"),
        (lambda p: p.sender.register(np.ones(0)), ValueError, "empty"),
        (lambda p: p.sender.register(np.array([None])), TypeError, "objects"),
        (lambda p: p.to_data.put_list(np.ones(4), [0.0], [0], 8), TypeError, "integer type, not float64"),
        (lambda p: p.to_data.put_list(np.ones(4), [0, 8], [0], 8), ValueError, "one length"),
        (lambda p: p.to_data.put_list(np.ones(4), [0, 8], [0, 25], 8), IndexError, "too short.*element 1"),
        (lambda p: p.to_data.put_list(np.ones(4), [0, 1 << 16], [0, 8], 8), IndexError, "element 1"),
        (lambda p: transfer(p, np.array([True])), TypeError, "integer type, not bool"),
        (lambda p: transfer(p, [-1]), IndexError, "-1"),
        (lambda p: transfer(p, [1 << 32]), IndexError, "2\\^32"),
        (lambda p: transfer(p, [1]), IndexError, "past a list"),
        (lambda p: p.signals.wait_signal(1, timeout=math.nan), ValueError, "timeout"),
        (lambda p: p.connection.notify(bytes(65537)), peal.Error, "65536"),
        (lambda p: p.connection.import_key(p.data.key[:-1]), peal.BadKeyError, "key"),
        (lambda p: p.data.tensor(np.int64, 8193), IndexError, "too short"),
        (lambda p: peal.Context(queue_dept=4), peal.BadSettingError, "(?i)queue_depth"),
        (lambda p: pickle.dumps(p.data), TypeError, "key"),
    ],
)
def test_bad_input_says_what_is_wrong_and_sends_nothing(pair, call, error, message):
    with pytest.raises(error, match=message):
        call(pair)
    pair.connection.flush()
    assert not pair.data.tensor().any() and not pair.signals.tensor().any()


def transfer(pair, indices):
    ours = peal.PreparedList((pair.sender.register(np.ones(1)), 0, 8))
    peal.PreparedList((pair.to_data, 0, 8)).transfer(indices, ours, [0])


def test_the_log_goes_to_logging(caplog, monkeypatch):
    monkeypatch.setenv("PEAL_NO_SUCH_SETTING", "1")
    peal.Context(timeout=0.5).close()
    [record] = [record for record in caplog.records if "PEAL_NO_SUCH_SETTING" in record.message]
    assert (record.name, record.levelno) == ("peal", logging.WARNING)


def test_a_wait_for_a_list_tells_of_a_full_mailbox(pair):
    requests = [pair.to_data.put_list(pair.sender.alloc(8), 0, 0, 8, notification=bytes(60000)) for _ in range(6)]
    pair.connection.flush()
    with pytest.raises(peal.TimedOutError, match="room in its mailbox"):
        requests[-1].wait(0.05)
    count = 0
    while count < 6:
        count += len(pair.receiver.notifications())
    requests[-1].wait()
