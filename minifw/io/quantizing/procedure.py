"""`minifw.quantize`: calibrate, choose the layers, rewrite the net, and measure what that did."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from minifw.io.loading import runnable_model
from minifw.io.mobile_exporter import assemble
from minifw.io.quantizing.calibrating import Calibration
from minifw.io.quantizing.choosing import gaining, why_float
from minifw.io.quantizing.costs import layer_costs
from minifw.io.quantizing.dataflow import Dataflow
from minifw.io.quantizing.examples import HELD_OUT_PERIOD, Batch, Examples, holding_out
from minifw.io.quantizing.layers import Layer, find_layers
from minifw.io.quantizing.movement import Movement, movements, worst_error
from minifw.io.quantizing.placing import Placement
from minifw.io.quantizing.report import LayerReport, Report
from minifw.io.quantizing.rewriting import rewritten
from minifw.proto.caffe2_pb2 import NetDef
from minifw.proto.declarations import InputShapes
from minifw.refusals import listed, suggest
from minifw.workspace.model import Model
from minifw.workspace.predictor import Predictor

_LIGHT = "it is too light to repay converting to bytes and back"


class Quantized(NamedTuple):
    """The two nets are a model like any other, for `minifw.load` or `to_onnx`."""

    init_net: NetDef
    predict_net: NetDef
    report: Report


class _Attempt(NamedTuple):
    """A model with some of the costliest layers left in float."""

    flow: Dataflow
    spared: Sequence[Layer]
    in_int8: Sequence[Layer]
    outputs: list[Movement]
    measured_on: int


def _refuse_quantized(model: Model) -> None:
    if found := model.quantized_operators():
        raise ValueError(f"{model.label} is quantised already: it has {listed(found)}. Start from the float model")


def _require_some(label: str, layers: Collection[Layer], reasons: Mapping[str, str]) -> None:
    if not layers:
        why = "; ".join(f"{count} layer(s): {reason}" for reason, count in Counter(reasons.values()).items())
        raise ValueError(f"{label} has nothing to quantise ({why or 'no Conv, FC or MatMul has constant weights'})")


def _asked_for(keep_float: Iterable[str] | str, known: Collection[str]) -> dict[str, str]:
    names = [keep_float] if isinstance(keep_float, str) else list(keep_float)
    for name in names:
        if name not in known:
            raise ValueError(f"the model has no layer {name!r}{suggest(name, known)}; it has {listed(known)}")
    return dict.fromkeys(names, "as asked")


def _calibrate(
    flow: Dataflow, layers: Sequence[Layer], examples: Examples, data: Any, validation: Any
) -> tuple[Calibration, Callable[[], Iterable[Batch]], str]:
    """Also the examples to measure on, and what they are."""
    placement = Placement(flow, layers)
    given = examples.each(data, "calibration")
    if validation is not None:
        batches = list(validation) if isinstance(validation, Iterator) else validation
        next(examples.each(batches, "validation"))  # so that a mistake shows early
        return Calibration(flow, placement, given), lambda: examples.each(batches, "validation"), "the validation data"
    held: list[Batch] = []
    first: list[Batch] = []

    def noting_first() -> Iterator[Batch]:
        for example in holding_out(given, held):
            if len(first) < HELD_OUT_PERIOD:
                first.append(example.copied())
            yield example

    calibration = Calibration(flow, placement, noting_first())
    if held:
        return calibration, lambda: held, "held out from calibration"
    return calibration, lambda: first, "the calibration data itself, so other data may move further"


def _sparing_fewest(attempt: Callable[[int], _Attempt], layers: int, max_error: float | None) -> _Attempt:
    """Their number is found by bisection."""
    best = attempt(0)
    least_error = worst_error(best.outputs)
    if max_error is None or least_error <= max_error:
        return best
    too_few = 0
    enough = layers
    while too_few + 1 < enough:
        count = (too_few + enough) // 2
        result = attempt(count)
        error = worst_error(result.outputs)
        if result.in_int8 and error > max_error:
            too_few = count
            least_error = min(least_error, error)
        else:
            enough = count
            best = result
    if enough == layers or not best.in_int8:
        raise ValueError(f"no int8 model has an error of at most {max_error:g}; the least was {least_error:.3g}")
    return best


def quantize_model(
    model: Model,
    data: Any,
    validation: Any = None,
    keep_float: Iterable[str] | str = (),
    max_error: float | None = None,
) -> Quantized:
    """`quantize`, for a model that is open."""
    if max_error is not None and not max_error > 0:
        raise ValueError(f"the largest error must be above 0; got {max_error}")
    _refuse_quantized(model)
    flow = Dataflow(model)
    same_weights = dict(flow.weights)  # an init net may draw new ones each time
    original = Predictor.of(Model(NetDef(), model.predict_net, model.inputs, model.outputs, same_weights), "cpu")
    layers, reasons = find_layers(flow)
    asked = _asked_for(keep_float, [*(layer.name for layer in layers), *reasons])
    _require_some(model.label, layers, reasons)
    examples = Examples(model, original)
    calibration, measured, measured_data = _calibrate(flow, layers, examples, data, validation)

    reasons |= {layer.name: reason for layer in layers if (reason := why_float(layer, calibration))}
    worthwhile = gaining(flow, [layer for layer in layers if layer.name not in reasons], calibration)
    free = gaining(flow, [layer for layer in worthwhile if layer.name not in asked], calibration)
    reasons = {layer.name: _LIGHT for layer in layers} | reasons | asked
    _require_some(model.label, free, reasons)
    costs, trials = layer_costs(flow, Placement(flow, worthwhile), calibration, measured())
    free.sort(key=lambda layer: -costs[layer.name])
    kept = [layer for layer in layers if layer.name in asked]

    def attempt(count: int) -> _Attempt:
        in_int8 = gaining(flow, free[count:], calibration)
        result = rewritten(flow, Placement(flow, in_int8), calibration, kept + free[:count])
        predictor = Predictor.of(result.model(flow.outputs))
        seen = 0

        def pairs() -> Iterator[tuple[list[Any], list[Any]]]:
            nonlocal seen
            for example in measured():
                seen += 1
                yield example.run(predictor), example.run(original)

        outputs = movements(model.outputs, pairs())
        return _Attempt(result, free[:count], in_int8, outputs, seen)

    result, spared, in_int8, outputs, measured_on = _sparing_fewest(attempt, len(free), max_error)
    reasons |= {layer.name: "it costs too much" for layer in spared}
    for layer in in_int8:
        del reasons[layer.name]
    if spared:
        measured_data += ", which also chose the layers in float"
    names = dict.fromkeys([*sorted(costs, key=lambda name: -costs[name]), *reasons])
    rows = [LayerReport(name, costs.get(name), reasons.get(name)) for name in names]
    report = Report(outputs, rows, calibration.count, measured_on, trials, measured_data)
    net = result.whole_net()
    return Quantized(*assemble(net, result.weights_of(net), examples.input_types()), report)


def quantize(
    *model: Any,
    calibration: Any,
    validation: Any = None,
    keep_float: Iterable[str] | str = (),
    max_error: float | None = None,
    input_shapes: InputShapes | None = None,
) -> Quantized:
    """An int8 model from a float one, and a report of how far its outputs moved and which layers cost most.

    The model and `input_shapes` are as for `load`. `calibration` is one batch, as an array or a dict of arrays, or an
    iterable of whatever `Predictor.run` takes, which is read once. The movement is measured on `validation`, which has
    the same form, or else on a part of the calibration data that is held out.

    `keep_float` names layers that stay in float. With `max_error` the costliest do too, until no output's relative
    error is larger.
    """
    opened = runnable_model(*model, input_shapes=input_shapes)
    return quantize_model(opened, calibration, validation, keep_float, max_error)
