"""A Python operator's functions live for as long as something can run them, and no longer."""

import copy
import gc
import pickle
import weakref

import pytest
from google.protobuf import text_format

from minifw import core, workspace
from minifw.io import mobile_exporter
from minifw.proto.caffe2_pb2 import NetDef
from minifw.workspace.current import current


@pytest.fixture(autouse=True)
def without_the_collector(ws):
    ws.feed("x", [1.0, 2.0])
    gc.disable()
    yield
    gc.enable()


def times(factor):
    return lambda inputs, outputs: outputs[0].feed(factor * inputs[-1].data)


def tripling():
    """A net that alone holds its function and its gradient's, and a function that counts those still alive."""
    net, functions = core.Net("tripling"), (times(3), times(3))
    net.Python(*functions)("x", "y")
    watched = list(map(weakref.ref, functions))
    return net, lambda: sum(f() is not None for f in watched)


def result(runnable):
    workspace.FeedBlob("y", [0.0])
    if isinstance(runnable, workspace.Predictor):
        return runnable.run({"x": [1.0, 2.0]})[0].tolist()
    current.ws.run(runnable)
    return workspace.FetchBlob("y").tolist()


def extended(net):
    (other := core.Net("other")).extend_ops(net.Proto().op)
    return other


OWNERS = {
    "itself": lambda net: net,
    "clone": lambda net: net.Clone("clone"),
    "partial clone": lambda net: net.Clone("clone", op_id_mask=[0], update_external_list=True),
    "appended": lambda net: core.Net("other").AppendNet(net),
    "extended": extended,
    "from its message": lambda net: core.Net(net.Proto()),
    "deep copy": copy.deepcopy,
    "unpickled": lambda net: pickle.loads(pickle.dumps(net)),
    "plan": lambda net: core.Plan(core.execution_step("step", net)),
    "predictor": lambda net: workspace.Predictor(NetDef(), net),
}


@pytest.mark.parametrize("owner", OWNERS)
def test_they_go_at_once_with_their_last_owner(owner, ws):
    net, alive = tripling()
    kept = OWNERS[owner](net)
    del net
    gc.collect()
    assert (result(kept), alive()) == ([3, 6], 2)
    ws.nets.clear()  # a plan creates its nets
    del kept
    assert alive() == 0


def edited_in(net):
    (other := core.Net("other")).Proto().op.extend(net.Proto().op)
    return other


MESSAGES = {
    "its own": lambda net: net.Proto(),
    "copied": lambda net: copy.deepcopy(net.Proto()),
    "one operator": lambda net: net.Proto().op[0],
    "edited into a net": edited_in,
    "plan": lambda net: core.Plan(core.execution_step("step", net)).Proto(),
    "exported": lambda net: mobile_exporter.Export(workspace, net, [])[1],
}


@pytest.mark.parametrize("ending", [gc.collect, workspace.ResetWorkspace])
@pytest.mark.parametrize("message", MESSAGES)
def test_a_bare_message_keeps_them(message, ending, ws):
    net, alive = tripling()
    kept = MESSAGES[message](net)
    del net
    ending()
    ws.feed("x", [1.0, 2.0])
    assert result(kept) == [3, 6]
    ws.nets.clear()
    del kept
    ending()
    assert alive() == 0


def test_an_operator_made_without_a_net():
    watched = weakref.ref(f := times(3))
    net = NetDef(op=[core.CreatePythonOperator(f, "x", "y")])
    del f
    gc.collect()
    assert result(net) == [3, 6]
    del net
    gc.collect()
    assert watched() is None


def test_a_created_net_outlives_its_net_and_differentiates():
    net, alive = tripling()
    net.AddGradientOperators(["y"])
    workspace.CreateNet(net)
    name = net.Name()
    del net
    gc.collect()
    workspace.RunNet(name)
    assert workspace.FetchBlob("x_grad").tolist() == [3, 3]
    workspace.ResetWorkspace()
    assert alive() == 0


def test_an_object_whose_method_is_in_its_own_net_is_collected():
    class Layer:
        def __init__(self):
            self.net = core.Net("layer")
            self.net.Python(self.forward)("x", "y")

        def forward(self, inputs, outputs):
            outputs[0].feed(3 * inputs[0].data)

    watched = weakref.ref(layer := Layer())
    assert result(layer.net) == [3, 6]
    del layer
    gc.collect()
    assert watched() is None


def test_bytes_run_after_every_net_has_gone():
    serialized = tripling()[0].Proto().SerializeToString()
    gc.collect()
    assert result(serialized) == [3, 6]


def test_a_function_that_has_gone_is_not_mistaken_for_a_new_one():
    net, _ = tripling()
    assert result(net) == [3, 6]
    text = str(net.Proto())
    del net
    successor = core.CreatePythonOperator(times(5), "x", "y")  # it is likely to get the same address
    for attempt in workspace.RunNetOnce, workspace.CreateNet:
        with pytest.raises(RuntimeError, match="freed with the last net that used it"):
            attempt(text_format.Parse(text, NetDef()))
    assert result(successor) == [5, 10]


def test_messages_that_the_collector_hides_keep_them():
    message = tripling()[0].Proto()
    gc.freeze()
    try:
        gc.collect()
    finally:
        gc.unfreeze()
    assert result(message) == [3, 6]
