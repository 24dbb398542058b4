"""Whole models by `minifw.load(..., device="cuda")`."""

import numpy as np
import pytest
from helpers.sampling import ALL_CASES
from helpers.zoo import mask_rcnn

import minifw
from minifw.workspace.explaining import explain

pytest.importorskip("onnx")
torch = pytest.importorskip("torch")


class Tagger(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(30, 16)
        self.attention = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, activation="gelu")
        self.recurrent = torch.nn.LSTM(16, 8, batch_first=True, bidirectional=True)

    def forward(self, ids):
        return self.recurrent(self.attention(self.embedding(ids)))[0].topk(3).values


@pytest.mark.filterwarnings("ignore")
def test_attention_and_a_recurrent_layer(cuda, tmp_path):
    torch.manual_seed(0)
    module, ids = Tagger().eval(), torch.randint(30, (3, 5))
    torch.onnx.export(module, (ids,), tmp_path / "tagger.onnx", dynamo=False)
    model = minifw.load(tmp_path / "tagger.onnx", device="cuda")
    for _ in range(3):  # as launches, captured, and replayed
        ids = torch.randint(30, (3, 5))
        np.testing.assert_allclose(model.run(ids.numpy())[0], module(ids).detach(), atol=1e-5)
    ws, net = model.bind([ids.numpy()])
    algorithms = [stage.algorithm for stage in explain(ws, net.name) if "BatchMatMul" in stage.operators]
    assert algorithms.count("CUBLAS") == 2 and "NUMPY" not in algorithms


def test_a_detector(cuda, emulated, shared):
    if emulated and not ALL_CASES:
        pytest.skip("is slow on the stand-in; set MINIFW_ALL_CASES=1")
    init_net, predict_net, known = mask_rcnn(shared)
    model = minifw.load(init_net, predict_net, device="cuda")
    scores, boxes, classes, masks = model.run([known["data"].astype("f"), known["im_info"]])
    np.testing.assert_array_equal(classes, known["float/class_nms"])
    np.testing.assert_allclose(scores, known["float/score_nms"], atol=1e-4)
    np.testing.assert_allclose(boxes, known["float/bbox_nms"], atol=1e-2)
    np.testing.assert_allclose(masks[range(len(masks)), classes.astype(int)], known["float/masks"], atol=1e-4)
