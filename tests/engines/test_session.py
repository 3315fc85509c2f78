"""A Session on a GPU: buffers, graphs, shapes, types and threads."""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import trtgraft
from tests.engines import opset_cases
from tests.engines.models import LARGEST, SMALLEST, USUAL, Writer, assert_close, engine, on_cpu
from trtgraft import InputError, cuda
from trtgraft._operator import TensorView
from trtgraft.building.builder import build_plan
from trtgraft.building.options import BuildOptions
from trtgraft.building.preparation import prepare
from trtgraft.runtime import staging
from trtgraft.tensorrt import find_tensorrt

pytestmark = pytest.mark.engine

HUGE = {"n": 4, "h": 256, "w": 256}
WRITER = Writer()
_x = WRITER.node("Add", WRITER.input("x", ("n", 3, "h", "w")), WRITER.input("b", ("n", 3, 1, 1)))
Y = WRITER.node("Relu", WRITER.plugin("GraftPad", _x, mode="edge", axes=[2, 3], pads=[1, 0, 0, 2]))
WRITER.output(Y)


def expected(feeds):
    pads = [(0, 0), (0, 0), (1, 0), (0, 2)]
    return np.maximum(np.pad(feeds["x"] + feeds["b"], pads, "edge"), 0)


def to_device(feeds, stream=None):
    return {name: cuda.DeviceArray.from_numpy(value, stream) for name, value in feeds.items()}


def graph_count(session):
    return session._runner.executor.graph_count


@pytest.fixture(scope="module")
def plan():
    options = BuildOptions(optimization_level=0, timing_cache=None, **WRITER.profile(high=HUGE))
    model = WRITER.model()
    return build_plan(model, prepare(model, options, find_tensorrt()), options)


@pytest.fixture
def session(plan):
    with trtgraft.Session(plan) as opened:
        yield opened


def test_an_engine_describes_itself(session):
    x = session.inputs[0]
    assert (x.name, x.dtype, x.shape) == ("x", np.float32, ("n", 3, "h", "w"))
    assert (x.min_shape, x.opt_shape, x.max_shape) == (
        (1, 3, 5, 6),
        (2, 3, 9, 12),
        (4, 3, 256, 256),
    )
    assert session.built_with["precision"] == "fp32"


def test_a_repeated_shape_replays_a_graph_on_new_values(session):
    for seed in range(12):
        feeds = WRITER.feeds((LARGEST, SMALLEST, USUAL)[seed % 3], seed)
        np.testing.assert_array_equal(session.run(feeds)[Y], expected(feeds))
    assert graph_count(session) == 3


def test_more_shapes_than_graphs(session):
    shapes = [{"n": 1, "h": 5 + index, "w": 6} for index in reversed(range(20))]
    for seed, sizes in enumerate(3 * shapes + 40 * shapes[-1:] + shapes):
        feeds = WRITER.feeds(sizes, seed)
        np.testing.assert_array_equal(session.run(feeds)[Y], expected(feeds))
    assert 0 < graph_count(session) < len(shapes)


@pytest.mark.parametrize("sizes", [USUAL, HUGE], ids=["copied", "lent"])
def test_results_outlive_later_runs_and_the_session(session, sizes):
    feeds = [WRITER.feeds(sizes, seed) for seed in range(8)]
    results = [session.run(each)[Y] for each in feeds]
    session.close()
    for each, result in zip(feeds, results, strict=True):
        np.testing.assert_array_equal(result, expected(each))


def test_buffers_are_reused(session):
    feeds = WRITER.feeds(HUGE)
    addresses = {session.run(feeds)[Y].ctypes.data for _ in range(10)}
    before = session.device_memory
    session.run(WRITER.feeds())
    assert len(addresses) == 1
    assert session.device_memory == before
    assert session._runner._uploads.host.locked


def test_a_pinned_array_is_sent_as_it_is(session):
    feeds = WRITER.feeds(HUGE)
    pinned = cuda.pinned_empty(feeds["x"].shape, feeds["x"].dtype)
    pinned[...] = feeds["x"]
    assert pinned.nbytes >= staging._LARGE_BYTES
    assert staging.is_pinned(pinned[1:]) and not staging.is_pinned(feeds["x"])
    session.run(feeds)
    (staged := session._runner._uploads.host.bytes)[...] = 0
    np.testing.assert_array_equal(session.run(feeds | {"x": pinned})[Y], expected(feeds))
    assert np.count_nonzero(staged) < pinned.nbytes // 2


@pytest.mark.parametrize("make", [np.empty, cuda.pinned_empty])
def test_a_stream_answers_in_order_though_its_buffer_is_refilled(make, session):
    sets = [WRITER.feeds(HUGE, seed=seed) for seed in range(3)]
    buffer = make(sets[0]["x"].shape, np.float32)

    def items():
        for feeds in sets * 4:
            buffer[...] = feeds["x"]
            yield feeds | {"x": buffer}

    results, wanted = list(session.stream(items())), list(map(expected, sets))
    for found, right in zip(results, wanted * 4, strict=True):
        np.testing.assert_array_equal(found[Y], right)


def test_a_stream_may_be_left_early(session):
    for outputs in session.stream(itertools.repeat(WRITER.feeds())):
        np.testing.assert_array_equal(session.run(WRITER.feeds())[Y], outputs[Y])
        break


def test_a_strided_host_array(session):
    feeds = WRITER.feeds(HUGE)
    feeds["x"] = feeds["x"].transpose(0, 1, 3, 2)[..., ::-1]
    np.testing.assert_array_equal(session.run(feeds)[Y], expected(feeds))


@pytest.mark.parametrize("own_stream", [False, True])
def test_device_arrays_in_and_out(session, own_stream):
    stream = cuda.Stream() if own_stream else None
    feeds = [WRITER.feeds(seed=seed) for seed in range(3)]
    arrays = [to_device(each) for each in feeds]
    for index in range(12):
        result = session.run(arrays[index % 3], stream=stream)[Y]
        np.testing.assert_array_equal(result.numpy(), expected(feeds[index % 3]))
        del result
    assert graph_count(session) > 0


def test_queued_runs_on_two_streams_do_not_share_scratch_at_once(session):
    streams = cuda.Stream(), cuda.Stream()
    feeds = [WRITER.feeds(HUGE, seed) for seed in range(6)]
    arrays = [to_device(each) for each in feeds]
    results = [session.run(each, stream=streams[i % 2])[Y] for i, each in enumerate(arrays)]
    for each, result in zip(feeds, results, strict=True):
        np.testing.assert_array_equal(result.numpy(), expected(each))


def test_host_and_unaligned_device_feeds_mix(session):
    feeds = WRITER.feeds()
    whole = cuda.DeviceArray.from_numpy(np.append(np.float32(0), feeds["x"]))
    view = TensorView(whole.pointer + 4, whole.dtype, (2, 3, 9, 12), (324, 108, 12, 1))
    shifted = cuda.DeviceArray(view, whole, whole.context, 0)
    np.testing.assert_array_equal(session.run(feeds | {"x": shifted})[Y].numpy(), expected(feeds))


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "message"),
    [
        ("x", (5, 3, 9, 12), "f4", "'x' has the shape 5x3x9x12, outside the profile"),
        ("x", (2, 4, 9, 12), "f4", "'x' must have the shape nx3xhxw"),
        ("x", (2, 3, 9, 12), "f8", "'x' must be float32, not float64"),
        ("b", (3, 3, 1, 1), "f4", "cannot take the shapes 'x' 2x3x9x12, 'b' 3x3x1x1"),
    ],
)
def test_a_bad_feed_is_named_and_harms_no_later_run(session, name, shape, dtype, message):
    feeds = WRITER.feeds()
    with pytest.raises(InputError, match=message):
        session.run(feeds | {name: np.zeros(shape, dtype)})
    np.testing.assert_array_equal(session.run(feeds)[Y], expected(feeds))


def test_a_strided_device_array_is_refused(session):
    feeds = WRITER.feeds()
    with pytest.raises(InputError, match="'x' must be contiguous"):
        session.run(to_device(feeds | {"x": np.asfortranarray(feeds["x"])}))


def test_forks_run_on_their_own_threads(session):
    def work(index):
        with session.fork() as fork:
            for seed in range(40):
                feeds = WRITER.feeds((USUAL, LARGEST)[seed % 2], 100 * index + seed)
                np.testing.assert_array_equal(fork.run(feeds)[Y], expected(feeds))
            return graph_count(fork)

    with ThreadPoolExecutor(4) as pool:
        assert min(pool.map(work, range(4))) > 0


def test_timing_leaves_the_session_usable(session):
    feeds = WRITER.feeds()
    samples, layers = session.time(feeds, 0.01), session.layer_times(feeds)
    assert len(samples) >= 5 and min(samples) > 0
    assert any("plugin" in name for name, _ in layers)
    other = WRITER.feeds(SMALLEST)
    np.testing.assert_array_equal(session.run(other)[Y], expected(other))


def test_a_damaged_engine_is_refused(plan):
    with pytest.raises(InputError, match="build it again"):
        trtgraft.Session(plan[: len(plan) // 2])
    with pytest.raises(InputError, match="built by this TensorRT version"):
        trtgraft.Session(plan[:8] + bytes([plan[8] ^ 1]) + plan[9:])


def test_int64_crosses_the_edge_on_every_host():
    w = Writer(np.int64)
    y = w.node("Sub", w.input("x", (2, 3)), w.constant([5]))
    x = np.array([[0, 1, -7], [2**30, 4, 5]])
    with engine(w.output(y).model()) as session:
        assert_close(session.run({"x": x}), {y: x - 5})
        assert_close({y: session.run(to_device({"x": x}))[y].numpy()}, {y: x - 5})
        if trtgraft.tensorrt.find_tensorrt().release.is_8_6:
            with pytest.raises(InputError, match="'x' has values beyond int32"):
                session.run({"x": x << 20})


def test_output_shapes_that_depend_on_the_data():
    w = Writer()
    positive = w.node("Greater", w.input("x", (4, 50)), w.constant(0, np.float32))
    y = w.node("NonZero", positive)
    with engine(w.output(y, dtype=np.int64).model()) as session:
        for centre in (0, 1, -100, -1, 0):
            x = w.feeds()["x"] + np.float32(centre)
            wanted = {y: np.array(np.nonzero(x > 0))}
            assert_close(session.run({"x": x}), wanted)
            assert_close({y: session.run(to_device({"x": x}))[y].numpy()}, wanted)


def test_an_engine_that_cannot_be_captured_keeps_running():
    w = Writer()
    positive = w.node("Greater", w.input("x", (50,)), w.constant(0, np.float32))
    indices = w.node("Cast", w.node("NonZero", positive), to=1)
    y = w.plugin("GraftPad", w.node("ReduceSum", indices), pads=[0, 0, 0, 1], mode="edge")
    with engine(w.output(y).model(), keep=["bounded"]) as session:
        for seed in range(8):
            feeds = w.feeds(seed=seed)
            assert session.run(feeds)[y].tolist() == [[np.flatnonzero(feeds["x"] > 0).sum()] * 2]


def test_an_input_that_holds_a_shape():
    w = Writer()
    y = w.node("Expand", w.input("x", (1, 1)), w.input("size", (2,), dtype=np.int64))
    ranges = {"min_shapes": {"size": (1, 1)}, "max_shapes": {"size": (8, 8)}}
    x = np.full((1, 1), 3, np.float32)
    with engine(w.output(y).model(), **ranges) as session:
        for size in ((2, 3), (8, 1), (2, 3), (2, 3)):
            result = session.run({"x": x, "size": np.array(size)})
            assert_close(result, {y: np.broadcast_to(x, size)})


def test_an_empty_batch():
    w = Writer()
    y = w.plugin("GraftPad", w.input("x", ("n", 3)), axes=[1], pads=[1, 1])
    with engine(w.output(y).model(), min_shapes={"x": (0, 3)}, max_shapes={"x": (4, 3)}) as session:
        for _ in range(3):
            assert session.run({"x": np.zeros((0, 3), np.float32)})[y].shape == (0, 5)


def test_recent_opsets_mean_the_same_on_every_host():
    writer = opset_cases.written()
    with engine(writer.model(), **writer.profile()) as session:
        for sizes in (USUAL, LARGEST):
            feeds = writer.feeds(sizes)
            assert_close(session.run(feeds), on_cpu(writer.model(), feeds, plugins="none"))


def test_an_engine_with_ultralytics_header_opens(plan, tmp_path):
    text = json.dumps({"task": "detect", "names": {0: "cat", 1: "dog"}}).encode()
    (path := tmp_path / "model.bin").write_bytes(len(text).to_bytes(4, "little") + text + plan)
    with trtgraft.Session(path) as session:
        assert session.job.names == ("cat", "dog")
        np.testing.assert_array_equal(session.run(WRITER.feeds())[Y], expected(WRITER.feeds()))
