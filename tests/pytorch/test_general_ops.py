"""What OpInfo's samples leave out: mixed dtypes, NaN, ties, bad indices and distributions."""

import itertools
import math

import pytest
import torch
from torch import distributions, special
from torch.nn import functional
from torch_opinfo import Findings, Sample, check, watched

import glovebox as gb

DTYPES = [torch.bool, torch.int32, torch.int64, torch.float32, torch.float64]
NAN, INF, SMALLEST = math.nan, math.inf, torch.iinfo(torch.int64).min
EDGES = [NAN, -INF, -1e30, -40, -3, -2.5, -1, -0.5, -1e-9, 0, 1e-9, 0.5, 1, 2, 2.5, 40, 1e30, INF]


def assert_matches(device, samples):
    with watched() as trail:
        check("sample", samples, device, trail, found := Findings())
    assert found.wrong == []
    assert found.matched
    assert not found.refused


def calls(functions, *args):
    return [Sample(function, args, {}) for function in functions]


def named(names):
    return [getattr(torch, x, None) or getattr(special, x) for x in names.split()]


def test_dtypes_are_promoted_as_in_pytorch(device):
    vectors = [torch.tensor([1, 3]).to(dtype) for dtype in DTYPES]
    operands = [*vectors, *[x[1].clone() for x in vectors], True, 2, 2.5]
    functions = [torch.add, torch.div, torch.lt, lambda a, b: torch.where(a > 1, a, b)]
    pairs = itertools.product(operands[:10], operands)
    assert_matches(device, [x for pair in pairs for x in calls(functions, *pair)])


def test_functions_of_one_value_at_their_edges(device):
    functions = named(
        "abs sign round trunc frac sqrt rsqrt reciprocal exp exp2 expm1 log log2 log10 log1p sinh "
        "cosh tanh asin acos atan asinh acosh atanh erf erfc erfinv erfcx ndtri log_ndtr lgamma "
        "digamma sigmoid relu nan_to_num signbit isfinite logit entr"
    )
    functions += [functional.softplus, functional.elu, functional.logsigmoid, functional.hardtanh]
    assert_matches(device, calls(functions, torch.tensor(EDGES)))


def test_functions_of_two_values_at_their_edges(device):
    functions = named(
        "maximum minimum fmax fmin pow atan2 hypot copysign logaddexp xlogy clamp_min eq le"
    )
    x = torch.tensor(EDGES)
    assert_matches(device, calls(functions, x[:, None], x))


@pytest.mark.parametrize(
    ("function", "low", "high"),
    [
        *[(f, -30, 30) for f in named("atan tan sinh cosh asinh lgamma digamma")],
        *[(f, -1, 1) for f in named("asin acos atanh erfinv")],
        (lambda x: torch.polygamma(2, x), 0, 30),
        (lambda x: special.ndtri(x.exp()), -600, 0),
        (special.erfcx, -5, 40),
    ],
)
def test_composed_functions_are_accurate_in_float64(device, function, low, high):
    x = torch.empty(500, dtype=torch.float64).uniform_(low, high)
    torch.testing.assert_close(function(x.to(device)).cpu(), function(x), rtol=1e-12, atol=1e-12)


def test_ties_and_nan_pick_the_places_that_pytorch_picks(device):
    x = torch.tensor([[1, 3, 3, 1, 2], [2, NAN, 5, NAN, 2], [-INF] * 5, [0, INF, 0, INF, 0]])
    functions = [
        *named("max min argmax argmin amax cummax cummin median nanmedian logsumexp logcumsumexp"),
        lambda x, dim: x.sort(dim=dim, stable=True),
        lambda x, dim: x.sort(dim=dim, stable=True, descending=True),
        lambda x, dim: x.topk(2, dim).values.detach(),
    ]
    assert_matches(device, calls(functions, x, 1) + calls(functions[:7], x.requires_grad_(), 1))


def test_the_last_write_to_a_place_wins(device):
    x, ids = torch.zeros(4), torch.tensor([2, 0, 2, 0, 2])
    functions = [
        lambda x, ids, new: x.index_put((ids,), new),
        lambda x, ids, new: x.scatter(0, ids, new),
        lambda x, ids, new: x.index_copy(0, ids, new),
    ]
    assert_matches(device, calls(functions, x, ids, torch.tensor([NAN, 1, 2, -INF, 4])))


READS = {
    "index": lambda x, ids: x[ids],
    "two indices": lambda x, ids: x[None][ids * 0, ids],
    "gather": lambda x, ids: x.gather(0, ids),
    "gather of one": lambda x, ids: x.expand(2, 3).gather(1, ids[:, None])[:, 0],
    "index_select": lambda x, ids: x.index_select(0, ids),
    "take": torch.take,
}


@pytest.mark.parametrize("bad", [3, -4, 2**62])
@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_a_read_at_a_secret_index_out_of_range_is_marked(device, read, bad):
    x, ids = torch.tensor([5, 6, 7]).to(device), torch.tensor([1, bad]).to(device)
    assert read(x, ids).tolist() == [6, SMALLEST]
    assert str(read(x.float(), ids).tolist()) == "[6.0, nan]"


WRITES = {
    "index_put": lambda x, ids, new: x.index_put((ids,), new),
    "scatter": lambda x, ids, new: x.scatter(0, ids, new),
    "scatter of one": lambda x, ids, new: x.expand(2, 3).scatter(1, ids[:, None], new[:, None]),
    "scatter_add": lambda x, ids, new: x.scatter_add(0, ids, new),
    "index_add": lambda x, ids, new: x.index_add(0, ids, new),
    "index_fill": lambda x, ids, new: x.index_fill(0, ids, 1),
    "put": torch.put,
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_at_a_secret_index_out_of_range_marks_everything(device, write):
    x, ids = torch.tensor([5, 6, 7]).to(device), torch.tensor([1, 3]).to(device)
    assert (write(x, ids, ids).cpu() == SMALLEST).all()
    assert write(x.float(), ids, ids.float()).cpu().isnan().all()


def test_an_index_on_the_cpu_that_is_out_of_range_raises(device):
    with pytest.raises(IndexError, match="index 3 is out of range"):
        torch.zeros(3, device=device)[torch.tensor([0, 3])]


@pytest.mark.parametrize("bad", [3, -1])
def test_a_label_out_of_range_gives_nan_and_an_ignored_one_nothing(device, bad):
    x = torch.randn(3, 3).to(device).requires_grad_()
    labels = torch.tensor([0, bad, -100]).to(device)
    losses = functional.cross_entropy(x, labels, reduction="none")
    losses.sum().backward()
    assert losses.isnan().tolist() == x.grad.isnan().all(1).tolist() == [False, True, False]
    assert not x.grad[2].any()
    assert functional.cross_entropy(x, labels).isnan()
    assert functional.one_hot(labels[:2], 3).tolist() == [[1, 0, 0], [SMALLEST] * 3]


def test_values_that_pytorch_refuses_give_nan(device):
    p = torch.tensor([0.5, 1.5, 0.5], device=device)
    losses = functional.binary_cross_entropy(p, p.roll(1), reduction="none")
    assert losses.isnan().tolist() == [False, True, True]
    singular = torch.ones(2, 2, device=device)
    assert torch.linalg.inv(singular).isnan().all()
    assert torch.linalg.solve(singular, p[:2]).isnan().all()
    factor, info = torch.linalg.cholesky_ex(-singular)
    assert factor.isnan().all()
    assert info == 1


def test_the_determinant_has_a_gradient_at_a_singular_matrix_and_a_second_one_elsewhere(device):
    def second(a):
        (first,) = torch.autograd.grad(torch.linalg.det(a), a, create_graph=True)
        return first

    assert_matches(device, calls([second], torch.randn(3, 3, requires_grad=True)))
    a = torch.tensor([[1.0, 2], [3, 6]], device=device, requires_grad=True)
    torch.linalg.det(a).backward()
    torch.testing.assert_close(a.grad.cpu(), torch.tensor([[6.0, -3], [-2, 1]]))


@pytest.mark.parametrize(
    "function",
    [
        torch.nonzero,
        torch.unique,
        torch.bincount,
        lambda x: x[x > 0],
        lambda x: x.masked_select(x > 0),
        lambda x: x.repeat_interleave(x),
        lambda x: x.index_put((x > 0,), x[:2]),
    ],
)
def test_a_result_of_a_secret_size_is_refused_with_a_remedy(device, function):
    with pytest.raises(gb.UnsupportedError, match=r"depend on secret values\. (Keep|Give)"):
        function(torch.arange(3, device=device))


def test_masks_that_keep_the_shape_or_are_on_the_cpu_work(device):
    def assign(x, value):
        x = x * 1
        x[x[:, 0] > 0] = value
        x[:, x[0] < 0] = -1
        return x

    plain = torch.tensor([True, False, True, True])
    functions = [assign, lambda x, _: x[plain], lambda x, row: x.index_put((plain,), x[:3] * row)]
    assert_matches(device, calls(functions, torch.randn(4, 3, requires_grad=True), torch.randn(3)))


def test_distributions_read_no_value_once_validation_is_off(device):
    def measure(make):
        return lambda a, b, x: (make(a, b).log_prob(x), make(a, b).entropy())

    kinds = ["Normal", "LogNormal", "Laplace", "Cauchy", "Gamma", "Beta", "Gumbel", "StudentT"]
    makers = [
        *[getattr(distributions, kind) for kind in kinds],
        lambda a, b: distributions.Bernoulli(logits=a),
        lambda a, b: distributions.Exponential(a),
        lambda a, b: distributions.MultivariateNormal(a, b.diag() + b.outer(b)),
    ]
    a, b, x = (torch.rand(3).add(0.1).mul(0.8).requires_grad_() for _ in range(3))
    samples = calls(map(measure, makers), a, b, x.detach())
    categorical = measure(lambda a, b: distributions.Categorical(logits=a))
    distributions.Distribution.set_default_validate_args(False)
    try:
        assert_matches(device, samples + calls([categorical], a, b, torch.tensor([2, 0])))
    finally:
        distributions.Distribution.set_default_validate_args(True)


def test_mistakes_in_shapes_and_dtypes_are_refused(device):
    x, ids = torch.ones(2, 3, device=device), torch.zeros(2, dtype=torch.int64, device=device)
    mistakes = {
        "differ; convert one": lambda: x @ x.T.double(),
        "must be integers": lambda: functional.nll_loss(x, ids.float()),
        "call .float": lambda: ids.mean(),
        "only a whole number": lambda: ids.add(ids, alpha=0.5),
        "does not fit": lambda: x.gather(1, ids),
        "-inf does not fit": lambda: ids.masked_fill(ids > 0, -INF),
        "out of range": lambda: x.sum(2),
    }
    for message, mistake in mistakes.items():
        with pytest.raises((gb.ShapeError, IndexError), match=message):
            mistake()
