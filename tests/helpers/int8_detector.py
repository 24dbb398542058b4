"""The int8 Mask R-CNN2Go with no two scores equal.

Scores that come from bytes often tie, and Caffe2 then takes boxes in whatever order its C++ library's sort leaves.
Run with Caffe2's Python and the model's folder, this file records what Caffe2 finds once the ties are broken.
"""

import sys
from pathlib import Path

import numpy as np

RECORDING = Path(__file__).parents[1] / "caffe2_recordings" / "files" / "int8_detector.npz"
OUTPUTS = "score_nms", "bbox_nms", "class_nms", "mask_fcn_probs"
RAMP = 2.0**-19
"""For each element. All of them together stay below a step of the proposals' logits."""


def without_ties(net, make_operator):
    """A copy in which a ramp is added to the scores that are sorted. Proposals are sorted by their logits."""
    sorted_blobs = {"GenerateProposals": ("rpn_cls_logits", RAMP), "BoxWithNMSLimit": ("cls_prob", RAMP / 8)}
    changed = type(net)()
    changed.CopyFrom(net)
    del changed.op[:]
    for op in net.op:
        if op.type in sorted_blobs:
            scores, step = sorted_blobs[op.type]
            ramp = make_operator("RangeFill", [scores], ["ramp"])
            scaled = make_operator("Scale", ["ramp"], ["ramp"], scale=step)
            changed.op.extend([ramp, scaled, make_operator("Add", [scores, "ramp"], ["distinct"]), op])
            changed.op[-1].input[0] = "distinct"
        else:
            changed.op.extend([op])
    return changed


def found(scores, boxes, classes, masks):
    """With each box's mask at its own class."""
    return {
        "scores": scores,
        "boxes": boxes,
        "classes": classes,
        "masks": masks[range(len(masks)), classes.astype(int)],
    }


if __name__ == "__main__":
    from caffe2.proto.caffe2_pb2 import NetDef
    from caffe2.python import core, workspace

    folder = Path(sys.argv[1])
    init_net, net = (NetDef.FromString((folder / f"int8_{part}_net.pb").read_bytes()) for part in ("init", "predict"))
    workspace.RunNetOnce(init_net)
    for name in ("data", "im_info"):
        workspace.FeedBlob(name, np.load(folder / "results.npz")[name].astype("f"))
    workspace.RunNetOnce(without_ties(net, core.CreateOperator))
    np.savez_compressed(RECORDING, **found(*workspace.FetchBlobs(OUTPUTS)))
