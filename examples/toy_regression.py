"""Fit a line with hand-written gradient descent. The net draws its own data, so the whole loop is one call."""

from minifw import core, workspace

init = core.Net("init")
true_w = init.GivenTensorFill([], "true_w", shape=[1, 2], values=[3.0, -1.0])
true_b = init.GivenTensorFill([], "true_b", shape=[1], values=[0.5])
w = init.UniformFill([], "w", shape=[1, 2], min=-1.0, max=1.0)
b = init.ConstantFill([], "b", shape=[1], value=0.0)
one = init.ConstantFill([], "one", shape=[1], value=1.0)
step = init.ConstantFill([], "step", shape=[1], value=0, dtype=core.DataType.INT64)

train = core.Net("train")
x = train.GaussianFill([], "x", shape=[64, 2])
noise = train.GaussianFill([], "noise", shape=[64, 1], std=0.01)
target = x.FC([true_w, true_b], "exact").Add(noise, "noisy").StopGradient([], "target")
loss = x.FC([w, b], "guess").SquaredL2Distance(target, "distance").AveragedLoss([], "loss")
gradients = train.AddGradientOperators([loss])

# The rate is negative, because WeightedSum adds.
rate = train.LearningRate(train.Iter(step, step), "rate", base_lr=-0.2, policy="step", stepsize=25, gamma=0.8)
for param in (w, b):
    train.WeightedSum([param, one, gradients[param], rate], param)

workspace.RunNetOnce(init)
workspace.CreateNet(train)
workspace.RunNet(train, num_iter=200)
print("y = {:.1f} x0 {:+.1f} x1 {:+.1f}".format(*workspace.FetchBlob(w)[0], *workspace.FetchBlob(b)))
