"""Predict with a model that comes as init_net.pb and predict_net.pb.

To have such files at hand, it first exports a classifier that tells which colour is the strongest in an image.
"""

from pathlib import Path

import numpy as np

from minifw import brew, mobile_exporter, model_helper, utils, workspace

model = model_helper.ModelHelper("colours")
means = brew.average_pool(model, "data", "means", global_pooling=True)
scores = brew.fc(model, means, "scores", 3, 3, weight_init=("GivenTensorFill", {"values": 5 * np.eye(3)}))
model.net.AddExternalOutput(brew.softmax(model, scores, "probabilities"))
workspace.RunNetOnce(model.param_init_net)
init_net, predict_net = mobile_exporter.Export(workspace, model.net, model.params)
Path("colours_init_net.pb").write_bytes(init_net.SerializeToString())
Path("colours_predict_net.pb").write_bytes(predict_net.SerializeToString())

# Image libraries give height x width x colour in bytes. This model wants floats, with the colours before the pixels.
photo = np.full((24, 32, 3), [40, 200, 90], np.uint8)
batch = utils.NHWC2NCHW(photo[None]).astype(np.float32) / 255

predictor = workspace.Predictor("colours_init_net.pb", "colours_predict_net.pb")
[probabilities] = predictor.run({"data": batch})
print(f"{['red', 'green', 'blue'][probabilities.argmax()]} with probability {probabilities.max():.2f}")
