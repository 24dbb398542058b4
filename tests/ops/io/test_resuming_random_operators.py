"""`Load` rewinds a net's random operators when it resumes that net's training, and at no other time."""

from pathlib import Path

import numpy as np
import pytest

from minifw import core
from minifw.workspace import Workspace

GOLDEN = Path(__file__).parents[2] / "io" / "golden"
PARAMETERS = ["w", "b"]
STATE = [*PARAMETERS, "w_moment", "b_moment", "iter"]


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(ws, kind, inputs=(), outputs=(), db="file", **arguments):
    ws.run(core.CreateOperator(kind, list(inputs), list(outputs), db=db, **arguments))


def training_net(scope="", seed=None):
    net = core.Net("train")
    with core.NameScope(scope):
        net.StopGradient("x", "x")
        net.LearningRate(net.Iter("iter", "iter"), "rate", base_lr=0.01, policy="fixed")
        y, _ = net.Dropout(net.FC(["x", "w", "b"], "h"), ["y", "mask"], is_test=0, random_seed=seed)
        gradients = net.AddGradientOperators([y.AveragedLoss([], "loss")])
        for name in PARAMETERS:
            dw = gradients[core.ScopedName(name)]
            net.MomentumSGDUpdate([dw, f"{name}_moment", "rate", name], [dw, f"{name}_moment", name], momentum=0.9)
    return net


def initialised(ws=None, scope=""):
    ws = ws or Workspace()
    for name, shape in {"x": (1, 2), "w": (64, 2), "w_moment": (64, 2), "b": 64, "b_moment": 64}.items():
        ws.feed(scope + name, np.ones(shape, "f"))
    ws.feed(scope + "iter", [0])
    return ws


def mask(ws, net, name="mask"):
    """The next one."""
    net.run()
    return np.packbits(ws.fetch(name)).tobytes()


def saved(names, **arguments):
    """A workspace that was saved in the middle of training, its net, and the mask that came next."""
    net = (ws := initialised()).create_net(training_net())
    net.run()
    run(ws, "Save", names, **arguments)
    return ws, net, mask(ws, net)


LOADS = {
    "everything": (STATE, [{"load_all": 1}], True),
    "by name": ([*STATE, "x", "loss"], [{"outputs": STATE}], True),
    "in two parts": (STATE, [{"outputs": STATE[:1]}, {"outputs": STATE[1:]}], True),
    "a file of the parameters": (PARAMETERS, [{"load_all": 1}], True),
    "a cached batch": (["x"], [{"outputs": ["x"]}], False),
    "all of a cached batch": (["x"], [{"load_all": 1}], False),
    "a checkpoint's batch": ([*STATE, "x"], [{"outputs": ["x"]}], False),
    "one layer": (STATE, [{"outputs": ["w", "absent"], "allow_incomplete": 1}], False),
    "a file of one layer": (["w"], [{"load_all": 1}], False),
    "without the optimizer": (STATE, [{"outputs": PARAMETERS}], False),
    "without the counter": (STATE, [{"outputs": STATE[:-1]}], False),
    "under other names": (STATE, [{"load_all": 1, "add_prefix": "teacher/"}], False),
}


@pytest.mark.parametrize("when", ["while training", "before CreateNet", "after CreateNet"])
@pytest.mark.parametrize("case", LOADS)
def test_only_a_resume_repeats_the_mask(case, when):
    names, loads, resumes = LOADS[case]
    ws, net, following = saved(names)
    if when != "while training":
        ws = initialised()
    if when == "after CreateNet":
        net = ws.create_net(training_net())
    for arguments in loads:
        run(ws, "Load", **arguments)
    if when == "before CreateNet":
        net = ws.create_net(training_net())
    assert (mask(ws, net) == following) == resumes


def test_parts_loaded_in_different_steps_are_no_resume():
    ws, net, following = saved(STATE)
    run(ws, "Load", outputs=STATE[:1])
    net.run()
    run(ws, "Load", outputs=STATE[1:])
    assert mask(ws, net) != following


def test_stored_names_may_differ():
    ws, net, following = saved(STATE, blob_name_overrides=(stored := list("ABCDE")))
    run(ws, "Load", outputs=STATE, source_blob_names=stored)
    assert mask(ws, net) == following


def test_a_checkpoint_survives_being_copied_without_its_net():
    ws, net, following = saved([*STATE, "x"])
    run(between := Workspace(), "Load", load_all=1)
    run(between, "Save", ["x"], db="batch")
    run(between, "Save", STATE, db="copy")
    for db, resumes in [("batch", False), ("copy", True)]:
        run(ws, "Load", db=db, load_all=1)
        assert (mask(ws, net) == following) == resumes


@pytest.mark.parametrize("stored", [["a/"], ["a/", "b/"]])
def test_another_net_is_left_alone(stored):
    ws = initialised(initialised(scope="a/"), "b/")
    nets = {f"{scope}/mask": ws.create_net(training_net(scope)) for scope in "ab"}

    def masks():
        return [mask(ws, net, name) for name, net in nets.items()]

    masks()
    run(ws, "Save", [scope + name for scope in stored for name in STATE])
    following = masks()
    run(ws, "Load", outputs=[f"a/{name}" for name in STATE])
    assert [a == b for a, b in zip(masks(), following, strict=True)] == [True, False]


def test_a_net_without_parameters_resumes_with_the_net_that_it_feeds():
    ws, nets = initialised(), {}
    for name in ("x", "unrelated"):
        (net := core.Net("noise")).UniformFill([], name, shape=[1, 2])
        nets[name] = ws.create_net(net)
    ws.create_net(training_net())

    def draws():
        return [net.run() or ws.fetch(name).tolist() for name, net in nets.items()]

    draws()
    run(ws, "Save", STATE)
    following = draws()
    run(ws, "Load", load_all=1)
    assert [a == b for a, b in zip(draws(), following, strict=True)] == [True, False]


def test_a_net_that_loads_its_batches_and_writes_checkpoints():
    ws, *_ = saved(["x"])
    (net := core.Net("whole")).Load([], ["x"], db="file")
    net.AppendNet(training_net()).Checkpoint(["iter", *STATE[:-1]], [], db="step_%d")
    running = ws.create_net(net)
    masks = [mask(ws, running) for _ in range(3)]  # steps 3 to 5
    assert len(set(masks)) == 3
    run(fresh := Workspace(), "Load", db="step_3", load_all=1)
    running = fresh.create_net(net)
    assert [mask(fresh, running) for _ in range(2)] == masks[1:]


RELEASED_MASK = bytes.fromhex("c44db0828a40ca08")
"""What version 0.1 drew after writing `resume_0_1.minidb` and `batch_0_1.minidb`."""


@pytest.mark.parametrize("created_first", [False, True])
@pytest.mark.parametrize("arguments", [{"load_all": 1}, {"outputs": STATE}])
@pytest.mark.parametrize("file", ["resume_0_1.minidb", "resume_with_needs.minidb"])
def test_earlier_checkpoints_resume(file, arguments, created_first):
    ws = initialised()
    net = ws.create_net(training_net()) if created_first else None
    run(ws, "Load", db=str(GOLDEN / file), **arguments)
    assert mask(ws, net or ws.create_net(training_net())) == RELEASED_MASK


@pytest.mark.parametrize("file", ["resume_0_1.minidb", "batch_0_1.minidb"])
def test_a_batch_from_version_0_1_rewinds_nothing(file):
    net = (ws := initialised()).create_net(training_net())
    run(ws, "Load", db=str(GOLDEN / file), outputs=["x"])
    assert mask(ws, net) != RELEASED_MASK


@pytest.mark.parametrize("batch_first", [False, True])
def test_before_the_net_exists_a_batch_from_version_0_1_yields_to_a_checkpoint(batch_first):
    *_, following = saved(STATE)
    ws, files = initialised(), ["file", str(GOLDEN / "batch_0_1.minidb")]
    for db in reversed(files) if batch_first else files:
        run(ws, "Load", db=db, load_all=1)
    assert mask(ws, ws.create_net(training_net())) == following
