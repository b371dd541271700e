"""The samples that ops are checked on: PyTorch's OpInfos, and cases for ops that have none."""

import functools

import torch
from torch import nn
from torch.nn import functional
from torch_opinfo import Sample

aten = torch.ops.aten

# Their values are left over from other uses of the memory, or are drawn a whole channel at a time.
SHAPES_ONLY = {
    *("empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"),
    *("nn.functional.dropout2d", "nn.functional.dropout3d"),
    "nn.functional.feature_alpha_dropout.with_train",
}
# These have further samples if no gradient is asked for.
_ALSO_WITHOUT_GRADIENTS = {"nn.functional.embedding", "nn.functional.embedding_bag", "scatter"}
_LARGEST_REFERENCE_INPUT = 4096
# PyTorch leaves a float that overflows an integer undefined, and takes polygamma's limit for NaN.
_NO_EXTREME_VALUES = {"byte", "char", "int", "long", "short", "polygamma"}


def _split_by_plain_indices(x, indices, *dim):
    return torch.tensor_split(x, indices.cpu() if torch.is_tensor(indices) else indices, *dim)


def _with_any_ties(function, dim_position):
    """PyTorch does not say which of equal values it picks. The indices must hold the values."""

    def call(x, *args, **kwargs):
        values, indices = function(x, *args, **kwargs)
        dim = kwargs.get("dim", [*args, -1][min(dim_position, len(args))])
        kept = indices.unsqueeze(dim) if indices.ndim < x.ndim else indices
        is_distinct = not x.ndim or kept.sort(dim).values.diff(dim=dim).all()
        return values, x.gather(dim, kept), is_distinct

    return call


def _function_of(info, dtype):
    """An OpInfo's function, adapted where its results could not be compared as they are."""
    if info.name == "tensor_split":
        return _split_by_plain_indices
    if info.name in ("sort", "argsort") and not dtype.is_floating_point:
        return lambda x, dim=-1, descending=False, **_: info.op(
            x, dim=dim, descending=descending, stable=True
        )
    if info.name in ("topk", "kthvalue", "mode") and not dtype.is_floating_point:
        return _with_any_ties(info.op, 0 if info.name == "mode" else 1)
    return info.op


def _inputs_of(info, dtype, most):
    """So many evenly spaced samples. Or all, and an elementwise op's extreme values too."""
    torch.manual_seed(0)
    differentiable = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
    # `info.sample_inputs` gives the same, but inspects the whole stack, which is slow.
    given = list(info.sample_inputs_func(info, "cpu", dtype, differentiable))
    if differentiable and info.name in _ALSO_WITHOUT_GRADIENTS:
        given += info.sample_inputs_func(info, "cpu", dtype, False)
    if most and len(given) > most:
        return [given[place * (len(given) - 1) // (most - 1)] for place in range(most)]
    is_elementwise = type(info).__name__ in ("UnaryUfuncInfo", "BinaryUfuncInfo")
    if not most and is_elementwise and info.name not in _NO_EXTREME_VALUES:
        for x in (info.reference_inputs_func or info.sample_inputs_func)(info, "cpu", dtype, False):
            if torch.as_tensor(x.input).numel() <= _LARGEST_REFERENCE_INPUT:
                given.append(x)
    return given


@functools.cache
def opinfos():
    """All but those that PyTorch itself can run only on a GPU."""
    from torch.testing._internal.common_methods_invocations import op_db

    return [info for info in op_db if not info.name.startswith("jiterator")]


def samples_of(info, dtype, most=None):
    """An OpInfo's samples, or so many evenly spaced ones, and then those of its in-place form."""
    given = _inputs_of(info, dtype, most)
    samples = [Sample(_function_of(info, dtype), (x.input, *x.args), x.kwargs) for x in given]

    def in_place(x, *args, **kwargs):
        with torch.no_grad():
            info.inplace_variant(written := x.clone(), *args, **kwargs)
        return written

    def works(sample):
        try:
            return sample.function(*sample.args, **sample.kwargs) is not None
        except (RuntimeError, TypeError, ValueError, AttributeError):
            return False  # The result's shape or dtype is not the input's.

    if info.inplace_variant:
        variants = [
            Sample(in_place, (x.input, *x.args), x.kwargs) for x in given if not x.broadcasts_input
        ]
        samples += list(filter(works, variants))[-2 if most else 0 :]
    return samples


def _floats(*shape):
    return torch.randn(shape, requires_grad=True)


def _case(function, *args, **kwargs):
    return Sample(function, args, kwargs)


def _module(module, *inputs, prepare=lambda x: x):
    """The module's weights are among the sample's tensors, so their gradients are checked too."""

    def call(weights, first, *others):
        return torch.func.functional_call(module, weights, (prepare(first), *others))

    return _case(call, dict(module.named_parameters()), *inputs)


def _packed(x):
    return nn.utils.rnn.pack_padded_sequence(x, [3, 2])


def _assign(x, index, value):
    x = x.clone()
    x[index] = value
    return x


def own_cases():
    """For the overloads that no sample of an OpInfo reaches, by the reason."""
    torch.manual_seed(0)
    whole, many = torch.randint(-9, 9, (2, 3)), torch.zeros(2000)
    ids = torch.tensor([[2, 0, 0], [1, 1, 2]])
    with_numbers = [torch.bitwise_and, torch.bitwise_or, torch.bitwise_xor, torch.xlogy]
    with_numbers += [torch.bitwise_left_shift, torch.bitwise_right_shift, torch.special.xlog1py]
    seeded = {"generator": torch.Generator().manual_seed(1)}
    layers = [nn.LSTM, nn.GRU, nn.RNN, functools.partial(nn.RNN, nonlinearity="relu")]
    cells = [
        nn.LSTMCell,
        nn.GRUCell,
        nn.RNNCell,
        functools.partial(nn.RNNCell, nonlinearity="relu"),
    ]
    return {
        "operators and Python numbers": [
            _case(lambda x, n: (x << 2, x >> 1, x << n, x >> n), whole, ids),
            _case(
                lambda x: (x.fmod(0.7), torch.remainder(2, x.detach()), x.clamp_max(0.1)),
                _floats(6),
            ),
            *[_case(op, *pair) for op in with_numbers for pair in ((ids, 5), (5, ids))],
            _case(aten.div.Scalar_mode, whole, 4, rounding_mode="trunc"),
            _case(lambda x, value: x.clone().fill_(value), _floats(3), _floats()),
        ],
        "assignments": [
            _case(_assign, _floats(3, 2), ids[0, :2], _floats(2)),
            _case(_assign, _floats(2, 3), whole > 0, 0.5),
            _case(aten.copy, many[:6].view(2, 3), whole[0]),
        ],
        "recurrent layers": [
            *[_module(layer(2, 3), _floats(3, 2, 2)) for layer in layers],
            *[_module(layer(2, 3), _floats(3, 2, 2), prepare=_packed) for layer in layers],
            *[_module(cell(2, 3), _floats(4, 2)) for cell in cells],
        ],
        "other layers": [
            _case(torch._weight_norm, _floats(3, 4), _floats(3, 1), 0),
            _case(functional.interpolate, _floats(1, 2, 6, 5), 3, mode="bicubic", antialias=True),
            _case(
                lambda *x: aten.embedding_bag(*x)[0], _floats(3, 2), ids[0], torch.tensor([0, 2])
            ),
        ],
        "calls of PyTorch's own": [
            _case(lambda x: (torch._is_all_true(x), torch._is_any_true(x)), whole > 0),
            _case(aten._unsafe_index, _floats(3, 2), [ids]),
            _case(aten._unsafe_index_put, _floats(3), [ids], _floats(2, 3), True),
            _case(aten._index_put_impl_, _floats(3).detach(), [ids], whole.float(), True),
            _case(aten.lift_fresh_copy, whole),
        ],
        **{
            f"random: {name}": [_case(draw, many, **options) for options in ({}, seeded)]
            for name, draw in {
                "rand": lambda x, **k: torch.rand(2000, device=x.device, **k),
                "randn": lambda x, **k: torch.randn(2000, device=x.device, **k),
                "rand_like": torch.rand_like,
                "randn_like": torch.randn_like,
                "randint": lambda x, **k: torch.randint(7, x.shape, device=x.device, **k),
                "randint from": lambda x, **k: torch.randint(3, 7, x.shape, device=x.device, **k),
                "randperm": lambda x, **k: torch.randperm(2000, device=x.device, **k),
                "random_": lambda x, **k: x.clone().random_(7, **k),
                "random_ from": lambda x, **k: x.clone().random_(3, 7, **k),
                "normal": lambda x, **k: torch.normal(1.0, x + 2, **k),
                "bernoulli": lambda x, **k: aten.bernoulli.p(x, 0.3, **k),
                "bernoulli_": lambda x, **k: x.clone().bernoulli_(x + 0.3, **k),
            }.items()
        },
    }
