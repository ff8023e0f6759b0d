"""What the GPU benchmark times: the cases and their inputs."""

from typing import NamedTuple

import torch

from shardloss.kernels.contract import NARROW

DTYPE = torch.bfloat16
SUPPORT = 64  # classes in a support, the k of top_k, and the targets of many_logprobs
# A toy case divides its sizes by these.
TOY_TOKENS, TOY_FEATURES, TOY_CLASSES, TOY_SIDE = 2048, 128, 32, 64


class Inputs(NamedTuple):
    student: tuple  # logits, or hidden states and a weight
    teacher: tuple  # likewise, or empty
    per_token: tuple  # targets, and then a policy loss's advantages or the supports

    @property
    def leaves(self):
        return [tensor for tensor in self.student if tensor.requires_grad]


class Case(NamedTuple):
    loss: str
    tokens: int  # or images
    features: int | None  # None for stored logits
    classes: int
    softcap: float | None = None
    frozen_head: bool = False
    shard: bool = False  # whether it is one of eight class shards, which gpu_shard stands in for
    side: int | None = None  # of square images, which have their classes in dimension 1
    goal: float | None = None  # for shardloss on an H100 or H200, as a multiple of the floor

    @property
    def fused(self):
        return self.features is not None

    @property
    def pixels(self):
        return (self.side, self.side) if self.side else ()

    @property
    def title(self):
        sizes = (self.tokens, self.features, self.classes, *self.pixels)
        shape = " x ".join(str(size) for size in sizes if size)
        softcap = f", softcap {self.softcap:g}" if self.softcap else ""
        frozen = ", frozen head" if self.frozen_head else ""
        shard = ", class shard" if self.shard else ""
        return f"{'fused_' if self.fused else ''}{self.loss} {shape}{softcap}{frozen}{shard}"

    def toy(self):
        """The same at a tiny size. Rows keep their alignment, and so their kernels' binaries."""
        fewer = self.classes // TOY_CLASSES // 16 * 16 + self.classes % 16
        if not self.fused and fewer <= NARROW:
            fewer = self.classes if self.classes <= NARROW else NARROW + 16 + self.classes % 16
        return self._replace(
            tokens=self.tokens // TOY_TOKENS + 1,
            features=self.features and self.features // TOY_FEATURES,
            classes=fewer,
            side=self.side and self.side // TOY_SIDE,
            goal=None,
        )

    def inputs(self, device):
        """The same values in every process."""
        torch.manual_seed(0)
        student = self._side(device)
        if self.loss == "top_k":
            return Inputs(student, (), ())
        for tensor in student[:1] if self.frozen_head else student:
            tensor.requires_grad_()
        if self.loss == "forward_kl":
            return Inputs(student, self._side(device), ())
        each = (SUPPORT,) if self.loss == "many_logprobs" else self.pixels
        target = torch.randint(self.classes, (self.tokens, *each), device=device)
        if self.loss in ("cross_entropy", "logprob", "many_logprobs"):
            return Inputs(student, (), (target,))
        if self.loss.startswith("support"):
            support = torch.randint(self.classes, (self.tokens, SUPPORT), device=device)
            return Inputs(student, (), (support[:, 0].clone(), support))
        return Inputs(student, (), (target, torch.randn(self.tokens, device=device)))

    def _side(self, device):
        """Logits of standard deviation 3, or a layer that makes them."""
        like = {"dtype": DTYPE, "device": device}
        if not self.fused:
            return (torch.randn(self.tokens, self.classes, *self.pixels, **like).mul_(3),)
        weight = torch.randn(self.classes, self.features, **like).mul_(3 * self.features**-0.5)
        return torch.randn(self.tokens, self.features, **like), weight


STORED = Case("cross_entropy", 8192, None, 131072, goal=1.05)
STORED_SHARD = Case("cross_entropy", 8192, None, 16032, shard=True, goal=1.05)
STORED_KL = Case("forward_kl", 8192, None, 131072)
FUSED = Case("cross_entropy", 8192, 4096, 128256, goal=1.05)
FUSED_NARROW = Case("cross_entropy", 8192, 1024, 128256, goal=1.20)
FUSED_SHARD = Case("cross_entropy", 8192, 4096, 16032, shard=True)
ROUTES = [FUSED, Case("cross_entropy", 8192, 2048, 128256), FUSED_NARROW]

# The most wanted come first, since a slow peer may not reach the last.
CASES = [
    STORED,
    FUSED,
    STORED_SHARD,
    FUSED_SHARD,
    *ROUTES[1:],
    Case("cross_entropy", 8192, None, 50257, goal=1.05),
    Case("cross_entropy", 16, None, 21, side=512),
    Case("cross_entropy", 2048, 4096, 128256),
    Case("cross_entropy", 8192, 4096, 128256, frozen_head=True),
    Case("cross_entropy", 8192, 1024, 50257),
    Case("cross_entropy", 8192, None, 131072, softcap=30.0),
    Case("cross_entropy", 8192, 4096, 128256, softcap=30.0),
    Case("cross_entropy", 2048, None, 131072),
    Case("cross_entropy", 65536, None, 16032, shard=True),
    Case("logprob_with_entropy", 8192, None, 131072),
    STORED_KL,
    Case("token_loss", 8192, 4096, 128256),
    Case("forward_kl", 8192, 4096, 128256),
    Case("support", 8192, 4096, 128256),
    Case("support_logging_entropy", 8192, 4096, 128256),
    Case("logprob", 8192, 4096, 128256, frozen_head=True),
    Case("logprob", 8192, 4096, 128256),
    Case("top_k", 8192, 4096, 128256, goal=1.25),
    Case("top_k", 8192, None, 131072),
    Case("many_logprobs", 8192, 4096, 128256),
    Case("many_logprobs", 8192, None, 131072),
    Case("cross_entropy", 16, None, 150, side=512),
    Case("cross_entropy", 65536, None, 1000),
    Case("cross_entropy", 65536, 4096, 128256),
]


def select(toy, only="", among=CASES):
    """The cases whose titles at full size hold `only`."""
    return [case.toy() if toy else case for case in among if only in case.title]
