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


def _split_by_plain_indices(x, indices, *dim):
    return torch.tensor_split(x, indices.cpu() if torch.is_tensor(indices) else indices, *dim)


# What is called in place of an OpInfo's function, where that could not be compared as it is.
_ADAPTED = {"tensor_split": _split_by_plain_indices}


@functools.cache
def opinfos():
    """All but those that PyTorch itself can run only on a GPU."""
    from torch.testing._internal.common_methods_invocations import op_db

    return [info for info in op_db if not info.name.startswith("jiterator")]


def samples_of(info, dtype, most=None):
    """An OpInfo's samples, or so many evenly spaced ones, and then those of its in-place form."""
    differentiable = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
    torch.manual_seed(0)
    given = list(info.sample_inputs("cpu", dtype, requires_grad=differentiable, set_seed=False))
    if most and len(given) > most:
        given = [given[place * (len(given) - 1) // (most - 1)] for place in range(most)]
    samples = [
        Sample(_ADAPTED.get(info.name, info.op), (x.input, *x.args), x.kwargs) for x in given
    ]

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
            _case(lambda x, n: (x << 2, x >> 1, x << n, x >> n, x & 5, x | 5, x ^ 5), whole, ids),
            _case(lambda x: (x.fmod(0.7), torch.remainder(2, x), x.clamp_max(0.1)), _floats(6)),
            _case(aten.div.Scalar_mode, whole, 4, rounding_mode="trunc"),
            _case(lambda x, value: x.clone().fill_(value), _floats(3), _floats()),
        ],
        "assignments": [
            _case(_assign, _floats(3, 2), ids[0, :2], _floats(2)),
            _case(_assign, _floats(2, 3), whole > 0, 0.5),
            _case(torch.scatter, _floats(2, 3).detach(), 1, ids, 2.0, reduce="multiply"),
            _case(torch.scatter, many[:6].view(2, 3), 1, ids, whole.float(), reduce="add"),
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
            _case(aten.embedding_bag.default, _floats(3, 2), ids.flatten(), torch.tensor([0, 2])),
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
