"""Every kind of derivative but a first backward pass is right, or raises and names itself."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import func
from torch.autograd import forward_ad
from torch.distributed.tensor import Replicate, Shard

import shardloss as sl
from shardloss import compat
from tests.support.placing import distribute
from tests.support.ranks import mesh
from tests.support.reference import whole

pytestmark = pytest.mark.filterwarnings("ignore")

TARGET, SETS = torch.tensor([0, 3, 1]), torch.tensor([[1, 2], [0, -1], [4, 3]])
LOGITS = torch.linspace(-2, 3, 15).double().view(3, 5).sin()
EYE, EACH = torch.eye(5).double(), torch.tensor([0.5, 1.0, 2.0]).double()


def _policy(stats, advantage):
    return advantage * stats.logprob.exp()


HEADS = {
    "stored": lambda x: x,
    "hidden": lambda x: sl.LinearLogits(x, EYE),
    "weight": lambda x: sl.LinearLogits(LOGITS, x.T @ x),
    "bias": lambda x: sl.LinearLogits(LOGITS, EYE, x[0]),
}
OF_LOGITS = {
    "cross_entropy": lambda z: sl.cross_entropy(z, TARGET),
    "none": lambda z: sl.cross_entropy(z, TARGET, reduction="none"),
    "entropy": lambda z: sl.token_stats(z, entropy=True).entropy,
    "support": lambda z: sl.token_stats(z, TARGET, support=SETS).logprob,
    "token_loss": lambda z: sl.token_loss(z, TARGET, _policy, EACH),
    "distillation": lambda z: sl.distillation_loss(z, LOGITS.flip(0)),
}
OF_OPTIONS = {
    "probabilities": lambda z, x: sl.cross_entropy(z, x.softmax(-1)),
    "temperature": lambda z, x: sl.cross_entropy(z, TARGET, temperature=x[:, 0].exp()),
    "token_weight": lambda z, x: sl.cross_entropy(z, TARGET, token_weight=x[:, 0].exp()),
    "normalizer": lambda z, x: sl.cross_entropy(z, TARGET, normalizer=x.exp().sum()),
    "extra": lambda z, x: sl.token_loss(z, TARGET, _policy, x[:, 0]),
}
FUNCTIONS = [
    *[lambda x, f=f, head=head: f(head(x)) for f in OF_LOGITS.values() for head in HEADS.values()],
    *[
        functools.partial(f, z)
        for f in OF_OPTIONS.values()
        for z in (LOGITS, HEADS["hidden"](LOGITS))
    ],
    lambda x: sl.nll_loss(x, TARGET),
    lambda x: sl.cross_entropy(x, TARGET, normalizer=sl.GlobalMean(TARGET)),
    lambda x: sl.cross_entropy(x * 1, TARGET, inplace_backward=True),
    lambda x: sl.reduce_sequences(x * x, reduction="mean"),
]


def _slope(f, x):
    """Along `x` itself, by differences."""
    return (f(x * (1 + 1e-6)) - f(x * (1 - 1e-6))) / 2e-6


def _gradient(f, x, **options):
    x = x if x.requires_grad else x.clone().requires_grad_()
    return torch.autograd.grad(f(x).sin().sum(), x, **options)[0]


def _dual(f, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x))).tangent


def _dual_upstream(f, x):
    result = f(leaf := x.clone().requires_grad_())
    return _dual(lambda upstream: torch.autograd.grad(result, leaf, upstream)[0], result.cos())


def _outer_jvp(f, x):
    """The inner transform hides the tangent."""
    return func.jvp(lambda x: func.grad(lambda a: a * f(x).sum())(EACH[1]), (x,), (x,))[1]


def _outer_grad(f, x):
    return func.grad(lambda x: func.grad(lambda a: a * f(x).sin().sum())(EACH[1]))(x)


def _second(f, x):
    leaf = x.clone().requires_grad_()
    return torch.autograd.grad(_gradient(f, leaf, create_graph=True), leaf, x)[0]


def _along(jacobian):
    return lambda f, x: (jacobian(f)(x) * x).sum((-2, -1))


def _vectorized(f):
    return functools.partial(torch.autograd.functional.jacobian, f, vectorize=True)


# How to take it, the answer, and the words by which an error names it.
DERIVATIVES = {
    "jvp": (lambda f, x: func.jvp(f, (x,), (x,))[1], _slope, "forward-mode"),
    "dual": (_dual, _slope, "forward-mode"),
    "dual under no_grad": (torch.no_grad()(_dual), _slope, "forward-mode"),
    "dual upstream": (_dual_upstream, _gradient, "forward-mode"),
    "jacfwd": (_along(func.jacfwd), _slope, "forward-mode"),
    "outer jvp": (_outer_jvp, lambda f, x: _slope(f, x).sum(), "forward-mode"),
    "jacrev": (_along(func.jacrev), _slope, "jacrev"),
    "outer grad": (_outer_grad, _gradient, "func.grad"),
    "batched upstream": (_along(_vectorized), _slope, None),
    "second": (_second, lambda f, x: _slope(lambda x: _gradient(f, x), x), "double backward"),
    "vmap": (lambda f, x: torch.vmap(f)(x[None])[0], lambda f, x: f(x), "vmap"),
    "vmap, then backward": (lambda f, x: _gradient(torch.vmap(f), x[None])[0], _gradient, "vmap"),
}


def _right_or_refused(take, exact, words):
    try:
        found = take()
    except RuntimeError as error:
        if words is None or "shardloss" not in str(error) or words not in str(error):
            raise
    else:
        torch.testing.assert_close(whole(found), exact())


@pytest.mark.parametrize("name", DERIVATIVES)
def test_every_argument_of_every_loss(name):
    take, exact, words = DERIVATIVES[name]
    for f in FUNCTIONS:
        _right_or_refused(*[functools.partial(g, f, LOGITS) for g in (take, exact)], words)


def test_what_has_no_gradient_has_no_tangent_either():
    for f in (lambda z: sl.top_k(z, 2).logprobs, lambda z: sl.distillation_loss(LOGITS, z)):
        for head in HEADS.values():
            with pytest.raises(NotImplementedError, match="forward-mode"):
                _dual(lambda x, f=f, head=head: f(head(x)), LOGITS)


@pytest.mark.parametrize("name", ["token_weight", "extra"])
def test_a_mixed_second_derivative_of_a_layer(name):
    hidden, option = (LOGITS.clone().requires_grad_() for _ in range(2))
    loss = OF_OPTIONS[name](HEADS["hidden"](hidden), option)
    with pytest.raises(RuntimeError, match="double backward"):
        torch.autograd.grad(loss, option, create_graph=True)


def test_compiled():
    f = OF_LOGITS["cross_entropy"]
    compiled = torch.compile(f, backend="aot_eager")
    compiled(LOGITS)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        _dual(compiled, LOGITS)
    torch.compiler.reset()
    with pytest.raises(NotImplementedError, match="vmap"):
        _gradient(torch.compile(torch.vmap(f), backend="aot_eager"), LOGITS[None])
    torch.compiler.reset()


def test_on_ranks(ranks):
    def second(loss, outer, *tensors):
        leaves = [x.clone().requires_grad_() for x in tensors]
        first = torch.autograd.grad(outer(loss(*leaves)).sum(), leaves, create_graph=True)
        penalty = sum(whole(x).square().sum() for x in first)
        return torch.cat([whole(x).flatten() for x in torch.autograd.grad(penalty, leaves)])

    def run():
        x, y = torch.randn(2, 8, 4).double()
        for other, placement in ((y, Shard(0)), (y[0], Replicate())):
            placed = distribute(x, mesh(4), [Shard(0)]), distribute(other, mesh(4), [placement])
            for reduction in ("mean", "sum", "none"):
                loss = sl.patch()(functools.partial(F.mse_loss, reduction=reduction))
                for outer in (torch.clone, torch.sin):
                    both = [
                        functools.partial(second, loss, outer, *z) for z in (placed, (x, other))
                    ]
                    linear = outer is torch.clone and other is y
                    _right_or_refused(*both, None if linear else "double backward")
        with sl.patch(), pytest.raises(NotImplementedError, match=r"func\.grad"):
            func.grad(F.mse_loss)(*placed)
        with pytest.raises(NotImplementedError, match="forward-mode"):
            _dual(lambda z: compat.loss_parallel_cross_entropy(z, TARGET, mesh(4), 20), LOGITS)

    ranks.run(run)
