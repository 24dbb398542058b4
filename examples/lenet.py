"""Train LeNet from a database, and save it as lenet.minidb. The images are noisy bars in one of four directions."""

import numpy as np

from minifw import brew, core, model_helper, optimizer, predictor_exporter, utils, workspace
from minifw.proto import caffe2_pb2
from minifw.proto.databases import write_records

rng = np.random.default_rng(0)
ROW, COLUMN = np.mgrid[-14:14, -14:14]
BARS = np.abs([ROW, COLUMN, ROW + COLUMN, ROW - COLUMN]) < 2


def records(count):
    for i, label in enumerate(rng.integers(4, size=count)):
        image = np.roll(BARS[label], rng.integers(-4, 5, size=2), axis=(0, 1)) * 155 + rng.integers(
            100, size=(1, 28, 28)
        )
        tensors = map(utils.NumpyArrayToCaffe2Tensor, [image.astype(np.uint8), np.int32(label)])
        yield f"{i:08}", caffe2_pb2.TensorProtos(protos=tensors).SerializeToString()


def add_input(model, db, batch_size):
    pixels, label = brew.db_input(model, ["pixels", "label"], batch_size, db, "minidb")
    data = model.Cast(pixels, "data", to=core.DataType.FLOAT).Scale([], "data", scale=1 / 256)
    return model.StopGradient(data, data), label


def add_lenet(model, data):
    x = brew.conv(model, data, "conv1", dim_in=1, dim_out=8, kernel=5)
    x = brew.max_pool(model, x, "pool1", kernel=2, stride=2)
    x = brew.conv(model, x, "conv2", dim_in=8, dim_out=16, kernel=5)
    x = brew.max_pool(model, x, "pool2", kernel=2, stride=2)
    x = brew.relu(model, brew.fc(model, x, "fc3", dim_in=16 * 4 * 4, dim_out=64), "relu3")
    return brew.softmax(model, brew.fc(model, x, "scores", dim_in=64, dim_out=4), "softmax")


write_records("train.minidb", records(640))
write_records("test.minidb", records(100))

train = model_helper.ModelHelper("train")
data, label = add_input(train, "train.minidb", batch_size=32)
loss = train.LabelCrossEntropy([add_lenet(train, data), label], "cross_entropy").AveragedLoss([], "loss")
train.AddGradientOperators([loss])
optimizer.build_sgd(train, base_learning_rate=0.03, momentum=0.9, policy="step", stepsize=1, gamma=0.99)
train.param_init_net.set_rand_seed(1)
workspace.RunNetOnce(train.param_init_net)
workspace.CreateNet(train.net)
for epoch in range(3):
    workspace.RunNet(train.net, num_iter=20)
    print(f"epoch {epoch}: loss {workspace.FetchBlob(loss):.3f}")

# The other two models name the same parameters, and leave their values alone.
test = model_helper.ModelHelper("test", init_params=False)
data, label = add_input(test, "test.minidb", batch_size=100)
brew.accuracy(test, [add_lenet(test, data), label], "accuracy")
workspace.RunNetOnce(test.param_init_net)
workspace.RunNetOnce(test.net)
print(f"test accuracy: {workspace.FetchBlob('accuracy'):.0%}")

deploy = model_helper.ModelHelper("deploy", init_params=False)
add_lenet(deploy, "data")
meta = predictor_exporter.PredictorExportMeta(deploy.net.Proto(), deploy.params, inputs=["data"], outputs=["softmax"])
predictor_exporter.save_to_db("minidb", "lenet.minidb", meta)

workspace.ResetWorkspace()
net = predictor_exporter.prepare_prediction_net("lenet.minidb", "minidb")
workspace.FeedBlob("data", (BARS[:, None] * 0.6 + 0.2).astype(np.float32))
workspace.RunNetOnce(net)
print("the saved model sees:", workspace.FetchBlob("softmax").argmax(axis=1).tolist())
