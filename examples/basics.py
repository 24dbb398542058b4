"""Blobs, operators, nets and gradients."""

import numpy as np

from minifw import brew, core, model_helper, workspace

# A workspace maps names to arrays, and an operator reads and writes those names.
workspace.FeedBlob("x", np.array([[-1, 2, -3], [4, -5, 6]], np.float32))
workspace.RunOperatorOnce(core.CreateOperator("Relu", ["x"], ["positive"]))
print("Relu:", workspace.FetchBlob("positive").tolist())

# A net is a list of operators. Building it computes nothing.
net = core.Net("squares")
total = net.Mul(["x", "x"], "squared").SumElements([], "total")
gradients = net.AddGradientOperators([total])
workspace.RunNetOnce(net)
print("gradient of the sum of squares:", workspace.FetchBlob(gradients["x"]).tolist())

# A model adds a second net, which gives the parameters their first values.
model = model_helper.ModelHelper(name="classifier")
scores = brew.fc(model, "x", "scores", dim_in=3, dim_out=4)
brew.softmax(model, scores, "probabilities")
workspace.RunNetOnce(model.param_init_net)
workspace.CreateNet(model.net)
workspace.RunNet(model.net)
print("parameters:", *model.params)
print("rows add up to:", workspace.FetchBlob("probabilities").sum(axis=1).round(4).tolist())
