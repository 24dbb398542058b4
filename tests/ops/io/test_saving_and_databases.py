import numpy as np
import pytest
from helpers.extras import DB_TYPES
from helpers.recordings import FILES

from minifw import core
from minifw.proto.caffe2_pb2 import BlobProto, TensorProto, TensorProtos
from minifw.proto.databases import read_records, write_records
from minifw.proto.tensors import to_tensor
from minifw.workspace import DeserializeBlob, SerializeBlob, Workspace, WorkspaceGuard

BLOBS = {
    "scope/matrix": np.arange(35, dtype="f4").reshape(5, 7) / 3,
    "odd#%name": np.array(1 / 3),
    "half": np.array([-0.1, np.inf], "f2"),
    "empty": np.zeros((0, 3), "i8"),
    "words": np.array([b"", b"a\0"], object),
    "text": b"not a tensor",
}


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(ws, kind, inputs=(), outputs=(), **arguments):
    ws.run(core.CreateOperator(kind, list(inputs), list(outputs), **arguments))
    return ws


def holding(blobs):
    ws = Workspace()
    for name, value in blobs.items():
        ws.feed(name, value)
    return ws


def assert_holds(ws, blobs):
    assert ws.names() == sorted(blobs)
    for name, value in blobs.items():
        np.testing.assert_array_equal(ws.fetch(name), value, strict=True)


@pytest.mark.parametrize("db_type", DB_TYPES)
@pytest.mark.parametrize("chunk_size", [-1, 3])
def test_round_trip(db_type, chunk_size):
    run(holding(BLOBS), "Save", BLOBS, db="saved", db_type=db_type, chunk_size=chunk_size)
    assert_holds(run(Workspace(), "Load", db="saved", db_type=db_type, load_all=1), BLOBS)


def test_caffe2s_checkpoint():
    ws = run(Workspace(), "Load", db=str(FILES / "checkpoint.minidb"), load_all=1)
    expected = dict(np.load(FILES / "checkpoint.npz"))
    assert_holds(ws, expected | {"words": expected["words"].astype(object), "text": expected["text"].item()})


def test_renaming():
    one, two = np.float32([1]), np.float32([2])
    ws = holding({"gpu_0/a": one, "b": two})
    run(ws, "Save", ["gpu_0/a", "b"], db="stripped", strip_prefix="gpu_0/")
    run(ws, "Save", ["gpu_0/a"], db="named", blob_name_overrides=["old/c"])
    loaded = run(Workspace(), "Load", dbs=["stripped", "named"], load_all=1, strip_prefix="old/", add_prefix="p/")
    assert_holds(loaded, {"p/a": one, "p/b": two, "p/c": one})
    assert_holds(run(Workspace(), "Load", [], ["x"], db="stripped", source_blob_names=["b"]), {"x": two})
    assert_holds(run(Workspace(), "Load", [], ["a", "z"], db="stripped", allow_incomplete=1), {"a": one})
    reading = run(Workspace(), "CreateDB", [], ["reader"], db="stripped", db_type="minidb")
    assert run(reading, "Load", ["reader"], ["b"]).fetch("b") == two
    with pytest.raises(RuntimeError, match="two inputs would be stored as 'x'"):
        run(ws, "Save", ["gpu_0/a", "b"], db="clash", blob_name_overrides=["x", "x"])
    with pytest.raises(RuntimeError, match="more than one stored blob would be 'a'"):
        run(ws, "Load", [], ["a"], dbs=["stripped", "stripped"])


def test_paths_start_at_the_root_folder(tmp_path):
    (tmp_path / "root").mkdir()
    (ws := holding({"iter": np.array([20])})).root_folder = "root"
    run(ws, "Save", ["iter"], db="here", absolute_path=1)
    for every in (10, 3):
        run(ws, "Checkpoint", ["iter"], db=f"every{every}_%05d", every=every)
    assert {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*")} == {"here", "root", "root/every10_00020"}


def test_a_failed_load_changes_nothing():
    run(holding({"a": [1], "weights": [2]}), "Save", ["a", "weights"], db="saved")
    with pytest.raises(RuntimeError, match=r"saved has no 'weight' .*'weights'"):
        run(ws := holding({"a": [5]}), "Load", [], ["a", "weight"], db="saved")
    assert_holds(ws, {"a": np.array([5])})


@pytest.mark.parametrize("kept", [[0, 1], [0, 2], [1, 2], [0, 1, 1, 2], []])
def test_missing_and_repeated_chunks(kept):
    run(holding({"x": np.arange(6)}), "Save", ["x"], db="saved", chunk_size=2)
    records = list(read_records("saved"))
    write_records("saved", [(records[i].key.decode(), records[i].value) for i in kept])
    with pytest.raises(RuntimeError, match="blob 'x' of saved cannot be read" if kept else "saved is empty"):
        run(Workspace(), "Load", db="saved", load_all=1)


def test_damaged_checkpoints_get_an_error_that_names_the_file(tmp_path):
    run(holding(BLOBS), "Save", BLOBS, db="saved", chunk_size=9)
    whole, generator, refused = (tmp_path / "saved").read_bytes(), np.random.default_rng(0), 0
    for position, byte in zip(generator.integers(len(whole), size=400), generator.bytes(400), strict=True):
        (tmp_path / "saved").write_bytes(whole[:position] + bytes([byte]) + whole[position + 1 :])
        try:
            run(Workspace(), "Load", db="saved", load_all=1)
        except RuntimeError as problem:
            assert "saved" in str(problem)
            refused += 1
    assert refused > 100


def test_devices(cuda):
    ws = holding({"host": [1.0]})
    ws.feed("device", [2.0], cuda)
    run(ws, "Save", ["host", "device"], db="saved")
    for arguments, kinds in [({}, "cpu cpu"), ({"keep_device": 1}, "cpu cuda"), ({"device_option": cuda}, "cuda cuda")]:
        ws = run(Workspace(), "Load", db="saved", load_all=1, **arguments)
        assert [ws.blobs[name].value.form.device.kind for name in ("host", "device")] == kinds.split()
        assert ws.fetch("device") == 2


def test_serializing_one_blob():
    with WorkspaceGuard(holding(BLOBS)):
        contents = {name: SerializeBlob(name) for name in BLOBS}
    with WorkspaceGuard(ws := Workspace()):
        for name, content in contents.items():
            DeserializeBlob(name, content)
        assert_holds(ws, BLOBS)
        with pytest.raises(RuntimeError, match=r"blob 'x' cannot be read.*0 elements"):
            DeserializeBlob("x", BlobProto(tensor=TensorProto(dims=[1 << 40])).SerializeToString())


def write_examples(db_type, count=5):
    examples = (TensorProtos(protos=[to_tensor(np.float32([i, -i])), to_tensor(np.array(i))]) for i in range(count))
    write_records("examples", [(f"{i:03}", x.SerializeToString()) for i, x in enumerate(examples)], db_type)


@pytest.mark.parametrize("db_type", DB_TYPES)
@pytest.mark.parametrize(
    ("shards", "batch_size", "expected"),
    [({}, 3, [[0, 1, 2], [3, 4, 0]]), ({}, 0, [0, 1]), ({"num_shards": 2, "shard_id": 1}, 3, [[1, 3, 1], [3, 1, 3]])],
)
def test_batches(db_type, shards, batch_size, expected):
    write_examples(db_type)
    ws = run(Workspace(), "CreateDB", [], ["reader"], db="examples", db_type=db_type, **shards)
    for labels in expected:
        run(ws, "TensorProtosDBInput", ["reader"], ["x", "label"], batch_size=batch_size)
        assert ws.fetch("label").tolist() == labels
        assert ws.fetch("x").tolist() == np.multiply.outer(labels, [1, -1]).tolist()


def test_bad_databases():
    with pytest.raises(RuntimeError, match="'examples' does not exist"):
        run(Workspace(), "CreateDB", [], ["reader"], db="examples", db_type="minidb")
    write_examples("minidb", count=1)
    with pytest.raises(RuntimeError, match="no record for shard 1"):
        run(Workspace(), "CreateDB", [], ["reader"], db="examples", db_type="minidb", num_shards=2, shard_id=1)
    ws = run(Workspace(), "CreateDB", [], ["reader"], db="examples", db_type="minidb")
    with pytest.raises(RuntimeError, match="has 2 tensors, for 1 outputs"):
        run(ws, "TensorProtosDBInput", ["reader"], ["x"])


@pytest.mark.parametrize("db_type", DB_TYPES)
def test_training_resumes_exactly(db_type):
    write_examples(db_type, count=7)
    net = core.Net("train")
    x, _ = net.TensorProtosDBInput("reader", ["x", "label"], batch_size=3)
    net.AtomicIter(["mutex", "iter"], "iter")
    dropped, _ = net.Dropout(net.FC([x, "w", "b"], "h"), ["dropped", "mask"], is_test=0)
    gradients = net.AddGradientOperators([net.AveragedLoss(net.Sqr(dropped, "squares"), "loss")])
    net.WeightedSum(["w", "one", gradients["w"], "rate"], "w")
    state = {"w": [[1.0, 2.0]] * 16, "b": [0.0] * 16, "one": [1.0], "rate": [-0.01], "iter": [0]}
    first = holding(state)
    run(run(first, "CreateMutex", [], ["mutex"]), "CreateDB", [], ["reader"], db="examples", db_type=db_type)

    def train(ws):
        running = ws.nets.get(net.Name()) or ws.create_net(net)
        for _ in range(4):
            running.run()
        return [ws.fetch(name).tolist() for name in ("w", "iter", "mask", "label")]

    before = train(first)
    run(first, "Save", [*state, "mutex", "reader"], db="checkpoint")
    assert train(run(Workspace(), "Load", db="checkpoint", load_all=1)) == train(first) != before
