import pytest

from minifw import core, workspace


def test_a_summary_goes_to_a_file_in_the_root_folder(tmp_path, ws, device):
    workspace.ResetWorkspace(tmp_path)
    net = core.Net("summarized")
    with core.DeviceScope(device):
        workspace.FeedBlob("../x", [[1.0, 2.0], [4.0, 9.5]])
        net.Summarize("../x", [], to_file=1)
    workspace.CreateNet(net)
    workspace.RunNet(net, 2)
    assert (tmp_path / "..%2Fx.summary").read_text() == "1 9.5 4.125 3.79418\n" * 2  # as Caffe2 writes it


@pytest.mark.parametrize("to_file", [0, 1])
def test_nothing_has_no_summary(ws, to_file):
    ws.feed("x", [])
    with pytest.raises(RuntimeError, match="must have an element"):
        ws.run(core.CreateOperator("Summarize", "x", "y", to_file=to_file))


def test_a_branch_may_write_a_summary(tmp_path, ws):
    workspace.ResetWorkspace(tmp_path)
    workspace.blobs.update(x=[2.0], c=True)
    then_net = core.Net("then")
    then_net.Summarize("x", [], to_file=1)
    workspace.RunOperatorOnce(core.CreateOperator("If", "c", [], then_net=then_net.Proto()))
    assert (tmp_path / "x.summary").read_text() == "2 2 2 0\n"


def test_a_model_may_summarize_but_not_to_a_file():
    net = core.Net("predict")
    net.Summarize("x", "y")
    assert workspace.Predictor(core.Net("init"), net).run([[2.0]])[0].tolist() == [2, 2, 2, 0]
    net.Summarize("x", [], to_file=1)
    with pytest.raises(RuntimeError, match="may not read or write files"):
        workspace.Predictor(core.Net("init"), net)


def test_a_created_net_may_have_a_summary_that_goes_nowhere(ws):
    ws.feed("x", [2.0])
    net = core.Net("net")
    net.Summarize(net.Negative("x", "y"), [])
    ws.create_net(net).run()
    assert ws.fetch("y") == -2
