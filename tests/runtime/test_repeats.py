from minifw import core
from minifw.runtime.repeats import Repeat, find_repeats


def layers(net, x, count, kinds=("Relu", "Tanh", "Sigmoid"), **arguments):
    for _ in range(count):
        y = x
        for kind in kinds:
            y = getattr(net, kind)(y, **arguments)
        x = net.Add([x, y])
    return x


def test_blocks_end_where_layers_do():
    net = core.Net("n")
    x = layers(net, net.Exp("x"), 5)
    net.Relu(layers(net, net.Log(x), 3, ("Abs", "Sqr", "Sqrt", "Negative")))
    assert find_repeats(net.Proto().op, 3) == [Repeat(1, 4, 5), Repeat(22, 5, 3)]
    assert find_repeats(net.Proto().op, 100) == []


def test_other_arguments_or_wiring_are_no_repeat():
    net = core.Net("n")
    x = "x"
    for i in range(4):
        x = layers(net, x, 1, ("Scale",) * 3, scale=1.5 + i)
    assert [each for each in find_repeats(net.Proto().op, 4) if each.length >= 4] == []
    net = core.Net("n")
    for swapped in (False, True):
        pair = [net.Relu(x), net.Tanh(x)]
        x = net.Sub(pair[::-1] if swapped else pair)
    assert find_repeats(net.Proto().op, 3) == []
