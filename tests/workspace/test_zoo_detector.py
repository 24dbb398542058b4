"""Mask R-CNN2Go and the style-transfer net, from end to end."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import int8_detector
from helpers.zoo import crayon_body, mask_rcnn

from minifw import core, workspace
from minifw.proto.nets import read_net


def test_mask_rcnn_gives_caffe2s_boxes_and_masks(shared):
    init_net, predict_net, known = mask_rcnn(shared)
    predictor = workspace.Predictor(init_net, predict_net)
    scores, boxes, classes, masks = predictor.run([known["data"].astype("f"), known["im_info"]])
    np.testing.assert_array_equal(classes, known["float/class_nms"])
    np.testing.assert_allclose(scores, known["float/score_nms"], atol=1e-4)
    np.testing.assert_allclose(boxes, known["float/bbox_nms"], atol=1e-2)
    np.testing.assert_allclose(masks[range(len(masks)), classes.astype(int)], known["float/masks"], atol=1e-4)

    nothing = predictor.run([np.zeros(known["data"].shape, "f"), known["im_info"]])
    assert [y.shape for y in nothing] == [(0,), (0, 4), (0,), (1,)]


def int8_mask_rcnn(shared, change=lambda net: net):
    """A predictor, the inputs, and Caffe2's results."""
    folder = shared / "caffe2/zoo/mask_rcnn_2go"
    known = dict(np.load(folder / "results.npz"))
    predictor = workspace.Predictor(folder / "int8_init_net.pb", change(read_net(folder / "int8_predict_net.pb")))
    return predictor, {"data": known["data"].astype("f"), "im_info": known["im_info"]}, known


def test_int8_mask_rcnn_gives_caffe2s_boxes_and_masks_where_no_scores_tie(shared):
    predictor, inputs, _ = int8_mask_rcnn(shared, lambda net: int8_detector.without_ties(net, core.CreateOperator))
    got = int8_detector.found(*predictor.run(inputs))
    for name, expected in np.load(int8_detector.RECORDING).items():
        np.testing.assert_allclose(got[name], expected, rtol=0, atol=1e-3 if name == "boxes" else 1e-6, err_msg=name)


def test_int8_mask_rcnn_finds_caffe2s_best_objects_whichever_way_ties_fall(shared):
    predictor, inputs, known = int8_mask_rcnn(shared)
    scores, boxes, classes, _ = predictor.run(inputs)
    for i in np.flatnonzero(known["int8/score_nms"] > 0.25):
        theirs = known["int8/bbox_nms"][i]
        alike = (classes == known["int8/class_nms"][i]) & (scores == known["int8/score_nms"][i])
        assert abs(boxes[alike] - theirs).max(axis=1).min() < 0.05 * (theirs[2:] - theirs[:2]).min()

    nothing = predictor.run(inputs | {"data": inputs["data"] * 0})
    assert [y.shape for y in nothing] == [(0,), (0, 4), (0,), (0, 81, 24, 24)]


def test_the_example_draws_on_the_person(shared, tmp_path):
    image = pytest.importorskip("PIL.Image")
    folder = shared / "caffe2/zoo/mask_rcnn_2go"
    before = np.load(folder / "results.npz")["data"][0, ::-1].transpose(1, 2, 0)
    image.fromarray(before).save(tmp_path / "before.png")
    script = Path(__file__).parents[2] / "examples/detect_objects.py"
    files = folder / "float_weights.npz", folder / "float_predict_net.pb", "before.png", "after.png"
    result = subprocess.run([sys.executable, script, *files], cwd=tmp_path, capture_output=True, text=True)
    assert "class 1: 1.00" in result.stdout, result.stderr
    is_painted = (np.asarray(image.open(tmp_path / "after.png")) != before).any(axis=2)
    assert is_painted[60:90, 125:155].all() and not is_painted[10:100, 260:].any()  # her face, and the wall


def test_the_style_net_is_its_body_between_the_conversions(shared):
    init_net, body, _, _ = crayon_body(shared)
    whole = read_net(init_net.with_name("predict_net.pb"))
    photo = np.load(shared / "caffe2/zoo/mask_rcnn_2go/results.npz")["data"][:, :, 40:104, 100:180]
    camera = np.pad(photo.transpose(0, 2, 3, 1), [(0, 0)] * 3 + [(0, 1)])
    [styled] = workspace.Predictor(init_net, whole).run([camera])

    ws = workspace.Workspace()
    ws.run(read_net(init_net))
    ws.feed("data_int8_bgra", camera)
    ws.run(whole.op[0])
    mean = ws.fetch("mean").reshape(3, 1, 1)
    noise = ws.fetch("b0") - (photo - mean)
    assert abs(noise.mean()) < 0.75 and abs(noise.std() - 5) < 0.5
    ws.run(body)
    expected = (ws.fetch("b0") + mean).clip(0, 255).transpose(0, 2, 3, 1)
    assert styled.dtype == np.uint8 and (styled[..., 3] == 255).all()
    np.testing.assert_allclose(styled[..., :3] + 0.5, expected, atol=0.51)
