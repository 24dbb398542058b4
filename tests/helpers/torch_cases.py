"""A function for each of the rules for ATen's operators, with inputs that have ties, zeros and infinities."""

from math import inf, nan

import torch
from torch.nn import functional as F

_generator = torch.Generator().manual_seed(0)


def floats(*shape):
    return torch.randn(shape, generator=_generator)


def integers(*shape, low=-3, high=4):
    return torch.randint(low, high, shape, generator=_generator)


def ties(*shape):
    return integers(*shape).float()


X, Y, ROW = floats(4, 6), floats(4, 6), floats(6)
POSITIVE, SMALL = X.abs() + 1.1, X.tanh() * 0.9
TIES, OTHER_TIES = ties(4, 6), ties(4, 6)
WHOLE, DIVISORS = integers(4, 6, low=-9, high=9), integers(6, low=1) * torch.tensor([1, -1] * 3)
MASK, OTHER_MASK = X > 0, Y > 0
SPECIAL = torch.tensor([[nan, inf, -inf], [0.0, -2.0, 3.0]])
LINES, IMAGES, VOLUMES = floats(3, 4, 10), floats(3, 4, 6, 8), floats(2, 4, 6, 8, 10)
CHANNELS = floats(4), floats(4)
IDS, LABELS = integers(4, 5, low=0, high=4), integers(4, low=0, high=6)
HEADS = floats(2, 4, 5, 8), floats(2, 4, 7, 8), floats(2, 4, 7, 8)
VISIBLE = (floats(2, 1, 5, 7) > 0) & (torch.arange(5) > 0)[:, None]  # the first query sees nothing


def each(names, *inputs, home=torch):
    return {name: (lambda *xs, name=name: getattr(home, name)(*xs), *inputs) for name in names.split()}


def writing(write):
    """A function that changes a copy of its first argument."""

    def function(x, *others):
        y = x * 1
        write(y, *others)
        return y

    return function


def written_to_fills(x):
    fills = torch.zeros(4, 6), x.new_ones(4, 6), torch.zeros_like(x), torch.tensor([[1.0] * 6] * 4)
    for y in fills:
        y[1:3] += x[:2]
    return [y * 2 for y in fills]


def pooled(kind, *settings, **keywords):
    ranks = enumerate([LINES, IMAGES, VOLUMES], 1)
    return {
        f"{kind}{rank}d {settings} {keywords}": (
            lambda x, rank=rank: getattr(F, f"{kind}{rank}d")(x, *settings, **keywords),
            x.round(),
        )
        for rank, x in ranks
    }


def resized(modes, **settings):
    return {
        f"{mode} {x.ndim} {settings}": (lambda x, mode=mode: F.interpolate(x, mode=mode, **settings), x)
        for mode, x in modes
    }


NEAREST = [(mode, x) for mode in ("nearest", "nearest-exact") for x in (LINES, IMAGES, VOLUMES)]
SMOOTH = [("linear", LINES), ("bilinear", IMAGES), ("bicubic", IMAGES), ("trilinear", VOLUMES)]

WITHOUT_SIZES = {
    **each("asinh atan ceil cos cosh erf exp exp2 expm1 floor neg round sigmoid sin sinh square tanh", X),
    **each("acosh log log2 log10 log1p reciprocal rsqrt sqrt", POSITIVE),
    **each("acos asin atanh tan", SMALL),
    **each("abs relu sign sgn", TIES),
    **each("isnan isinf nan_to_num", SPECIAL),
    **each("celu elu gelu glu hardshrink leaky_relu logsigmoid mish selu silu softplus softsign", X, home=F),
    **each("hardsigmoid hardswish hardtanh relu6", TIES * 2, home=F),
    **each("add sub rsub mul div", X, ROW),
    **each("lerp addcmul addcdiv", X, Y, POSITIVE),
    **each("eq ne lt le gt ge maximum minimum clamp_min clamp_max", TIES, OTHER_TIES),
    **each("logical_and logical_or logical_xor", TIES, MASK),
    **each("bitwise_and bitwise_or bitwise_xor floor_divide remainder fmod true_divide", WHOLE, DIVISORS),
    "tanh of gelu": (lambda x: F.gelu(x, approximate="tanh"), X),
    "softplus with a threshold": (lambda x: F.softplus(x, 2, 1), X),
    "threshold": (lambda x: F.threshold(x, 1, -5), TIES),
    "negative slope": (lambda x: F.leaky_relu(x, -0.5), TIES),
    "prelu": (F.prelu, IMAGES.round(), CHANNELS[0]),
    "numbers": (lambda x: (2 - x, 3 / (x * x + 1), x.add(2, alpha=3), x % 2, x**3, 2**x, x.fmod(0.7)), X),
    "powers": (torch.pow, POSITIVE, Y),
    "promotion": (lambda i, m: (i / 2, i + 0.5, i.to(torch.uint8) + 200, i.int() * i, m * m, i > 0.5), WHOLE, MASK),
    "compared with numbers": (lambda x: (x == 1, x != 1, x < 1, x <= 1, x > 1, x >= 1), TIES),
    "rounded quotients": (lambda a, b: (a.div(b, rounding_mode="trunc"), a // 4), WHOLE, DIVISORS),
    "quotients at the limit": (lambda a: a // 7, torch.tensor([-128, -127, 127], dtype=torch.int8)),
    "masks": (lambda a, b: (a & b, a | b, a ^ b, ~a, a.logical_not()), MASK, OTHER_MASK),
    "bits": (lambda i: (i & 5, i | 5, i ^ 5, ~i, i.bitwise_and(3), i.bitwise_or(3), i.bitwise_xor(3)), WHOLE),
    "clamp": (lambda x, y: (x.clamp(-1, 2), x.clamp(y), x.clamp_min(0), x.clamp_max(0)), TIES, OTHER_TIES),
    "where": (lambda m, x, y: (x.where(m, y), *(torch.where(m, *p) for p in [(x, 1), (1, y), (1, 2.5)])), MASK, X, Y),
    "masked fill": (lambda x, m: (x.masked_fill(m, -inf), x.masked_fill(m, x.sum())), X, MASK),
    "same padding": (lambda x, w: F.conv1d(x, w, padding="same"), LINES, floats(5, 4, 3)),
    "casts": (lambda x: (x.long(), x.bool().float(), x.to(torch.int8) * 2), TIES),
}

WITH_SIZES = {
    **each("sum mean prod max min argmax argmin var std", X),
    **each("any all", MASK),
    **each("zeros_like ones_like rand_like randn_like tril triu clone", X),
    "along axes": (lambda x: (x.sum((0, -1)), x.mean(1, True), x.prod(2), x.logsumexp(1), x.cumsum(2)), IMAGES),
    "extremes": (lambda x: (x.amax(1), x.amin((0, 1)), x.max(), *x.max(0), *x.min(1, True), x.argmax(1)), TIES),
    "infinite extremes": (lambda x: x.detach().amax(0) + x[1].amax(), SPECIAL),
    "truths": (lambda m: (m.any(0), m.all(1, True), m.any((0, 1)), m.all((0,))), MASK),
    "moments": (lambda x: (*torch.var_mean(x, 0, correction=0), *torch.std_mean(x, 1), (x * 0).std(0)), X),
    "norms": (lambda x: (x.norm(dim=1), x.norm(1), F.normalize(x), (x * 0).norm()), X),
    "softmax": (lambda x: (x.softmax(1), x.softmax(-1), x.log_softmax(0)), IMAGES),
    "reshapes": (lambda x: (x.flatten(1) * 2, x.view(len(x), 2, 2, -1) * 2, x.reshape(-1, x.shape[3]) * 2), IMAGES),
    "turns": (lambda x: (x.permute(0, 2, -1, 1) * 2, x.mT.contiguous(), x[0, 0].t() * 2, x[None] * 2), IMAGES),
    "squeezes": (lambda x: (x[:, :1].squeeze() * 2, x[:1].squeeze(0) * 2, x[:1].squeeze((0, 1)) * 2), X),
    "slices": (lambda x: (x[1:, ::2] * 2, x[-1] * 2, x[:, : x.shape[1] // 2] * 2, x[len(x) - 2] * 2), X),
    "splits": (lambda x: [y * 2 for y in (*x.chunk(2, 1), *x.split([1, 3], 1), *x.split(3, 1), *x.unbind(1))], IMAGES),
    "joins": (lambda x, y: (torch.cat([x, y.long(), torch.empty(0)], -1), torch.stack([x, y], 1)), X, Y),
    "repeats": (lambda x: (x.expand(2, -1, -1) * 2, x.repeat(2, 1, 3), x[:1].expand_as(x) + x), X),
    "flips and rolls": (lambda x: (x.flip(0, 1), x.roll((1, -2), (0, 1)), x.roll(len(x) // 2, 1)), X),
    "pads": (lambda x: [F.pad(x, (1, 2, 0, 3), mode) for mode in ("reflect", "replicate", "circular")], IMAGES),
    "crops": (lambda x: (F.pad(x, (-1, 2, len(x), 0), value=1.5), torch.constant_pad_nd(x, (1, 0))), X),
    "shuffles": (lambda x: (F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 2), F.channel_shuffle(x, 2)), IMAGES),
    "fills": (lambda x: x + x.new_ones(6) + x.new_zeros(6) + x.new_full([6], 2) + torch.full_like(x, 3), X),
    "factories": (lambda x: x * torch.ones(x.shape) + torch.zeros(6) + torch.full([len(x), 1], 2.0), X),
    "ranges": (lambda x: (x + torch.arange(x.shape[1]), torch.arange(2, 9, 3), torch.arange(1.0, 4)), X),
    "fractions": (lambda x: x * torch.arange(0, 1.2, 0.2) + torch.tensor([1.0, 2, 3, 4, 5, 6]), X),
    "embedding": (lambda w, i: (F.embedding(i, w), F.embedding(i, w, padding_idx=2)), X, IDS),
    "gathers": (lambda x, i: (x.gather(1, i), x.index_select(1, i[0]), x[i], x[:, i], *x.topk(2)), X, IDS),
    "indices": (lambda x, i: (x[:, i[0], i[:, :1]], x[:, i, :, -i], x[i % 3, i]), IMAGES, IDS),
    "scatters": (lambda x, i, y: (x.scatter_add(1, i, y[:, :5]), x.scatter(1, i[:, :1], 2.0)), X, IDS, Y),
    "scattered rows": (lambda x, i, y: x.scatter(1, i[:, :1], y[:, :1]), X, IDS, Y),
    "puts": (lambda x, i, y: x.index_put((i[0, :4],), y, accumulate=True), X, IDS, Y),
    "writes under a mask": (writing(lambda y, m: y.__setitem__(m, 0.0)), X, MASK),
    "writes to slices": (writing(lambda y, z: (y[1:, ::2].mul_(z[1:, :3]), y[0].fill_(2), y.t()[1].zero_())), X, Y),
    "writes to parts": (writing(lambda y, z: (y.view(-1)[3:9].neg_(), y.__setitem__(-1, z))), X, ROW),
    "writes to zeros": (written_to_fills, X),
    "writes to chunks": (writing(lambda y: y.chunk(2, 1)[1].add_(1)), WHOLE),
    "linear": (lambda x, w, b: (F.linear(x, w, b), F.linear(x, w), F.linear(x[0, 0], w, b)), LINES, floats(6, 10), ROW),
    "products": (lambda a, b: (a @ b.T, a.mm(b.T), a[None].bmm(b.T[None]), a @ b[0], a[0] @ b[0]), X, Y),
    "added products": (lambda c, a, b: (c.addmm(a.T, b), c.addmm(a.T, b, beta=2, alpha=3)), ROW, X, Y),
    "einsum": (lambda q, k: torch.einsum("bhqd,bhkd->bqhk", q, k), *HEADS[:2]),
    "batch norm": (lambda x, w, b: F.batch_norm(x, None, None, w, b, True), IMAGES, *CHANNELS),
    "instance norm": (lambda x, w, b: F.instance_norm(x, weight=w, bias=b), IMAGES, *CHANNELS),
    "group norm": (lambda x, w, b: F.group_norm(x, 2, w, b), IMAGES, *CHANNELS),
    "layer norm": (lambda x, w: (F.layer_norm(x, [6], w, w), F.layer_norm(x, [6], w), F.layer_norm(x, [6])), X, ROW),
    "rms norm": (lambda x, w: (F.rms_norm(x, [6], w, 0.1), F.rms_norm(x, [6])), X, ROW),
    "attention": (F.scaled_dot_product_attention, *HEADS, VISIBLE),
    "attention with a bias": (F.scaled_dot_product_attention, *HEADS, floats(4, 5, 7)),
    "attention with dropout": (lambda *x: F.scaled_dot_product_attention(*x, dropout_p=0.3), *HEADS, VISIBLE),
    "causal attention": (
        lambda q, k, v: F.scaled_dot_product_attention(q, k[:, :2], v[:, :2], is_causal=True, enable_gqa=True),
        *HEADS,
    ),
    "dropout": (
        lambda x: (F.dropout(x, 0.3), F.dropout(x.mT, 0.6), F.dropout2d(x), F.alpha_dropout(x, 0.2, True)),
        IMAGES,
    ),
    "noise": (lambda x: x * torch.rand(x.shape) + torch.randn(6) + x.new_empty(6).uniform_(2, 3), X),
    "losses": (lambda x, y: (F.mse_loss(x, y), F.l1_loss(x, y), F.smooth_l1_loss(x, y), F.huber_loss(x, y)), X, Y),
    "cross entropy": (lambda x, label, w: F.cross_entropy(x, label, w.detach().abs(), ignore_index=2), X, LABELS, ROW),
    "binary cross entropy": (F.binary_cross_entropy_with_logits, TIES, Y.sigmoid()),
    "conv1d": (lambda x, w: F.conv1d(x, w, padding=2, dilation=2), LINES, floats(5, 4, 3)),
    "conv2d": (lambda x, w, b: F.conv2d(x, w, b, (2, 1), (1, 0), groups=2), IMAGES, floats(6, 2, 3, 2), ROW),
    "conv3d": (lambda x, w: F.conv3d(x, w, stride=2), VOLUMES, floats(3, 4, 2, 2, 2)),
    "one image": (lambda x, w: F.conv2d(x[0], w), IMAGES, floats(6, 4, 3, 3)),
    "transposed": (lambda x, w, b: F.conv_transpose2d(x, w, b, 2, 1, 1, 2), IMAGES, floats(4, 3, 3, 3), ROW),
    **pooled("max_pool", 3, 2, 1, ceil_mode=True),
    **pooled("max_pool", 2, return_indices=True),
    **pooled("avg_pool", 3, 2, 1),
    **pooled("adaptive_avg_pool", 1),
    **pooled("adaptive_avg_pool", 4),
    **pooled("adaptive_max_pool", 1, return_indices=True),
    **resized(NEAREST, scale_factor=2),
    **resized(NEAREST, size=7),
    **resized(SMOOTH, scale_factor=1.5),
    **resized(SMOOTH, size=5, align_corners=True),
    "grid sample": (lambda x, grid: F.grid_sample(x, grid, align_corners=False), IMAGES, floats(3, 2, 5, 2)),
}
"""Those in which sizes play a part."""
