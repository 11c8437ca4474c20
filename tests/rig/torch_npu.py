"""A stand-in for torch_npu's operators, from their declarations and manuals in Ascend/op-plugin.

It shows that our calls fit those. It says nothing of the real operators.
"""

import torch
import torch.nn.functional as F

_fused_adamw = torch._fused_adamw_


def fused_adamw(*arguments, grad_scale=None, **options):
    return _fused_adamw(*arguments, **options)


def npu_rms_norm(x, gamma, epsilon=1e-6):
    rstd = (x.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (x * rstd * gamma).to(x.dtype), rstd


def npu_rotary_mul(x, r1, r2, rotary_mode="half"):
    assert r1.shape == r2.shape == (1, x.shape[1], 1, x.shape[3])
    first, second = x.chunk(2, -1)
    return r1 * x + r2 * torch.cat([-second, first], -1)


def npu_swiglu(x, dim=-1):
    gate, up = x.float().chunk(2, dim)
    return (gate * gate.sigmoid() * up).to(x.dtype)


def npu_fusion_attention(
    query,
    key,
    value,
    head_num,
    input_layout,
    *,
    atten_mask=None,
    scale=1.0,
    pre_tockens=2**31 - 1,
    next_tockens=2**31 - 1,
    sparse_mode=0,
):
    """Mode 2 is causal from the top left, 3 from the bottom right, and 4 a band from there."""
    assert (input_layout, head_num) == ("BSND", query.shape[2])
    assert atten_mask.equal(torch.ones(2048, 2048, dtype=torch.bool).triu(1))
    k, v = (x.float().repeat_interleave(head_num // x.shape[2], 2) for x in (key, value))
    scores = torch.einsum("bqnd,bknd->bnqk", query.float(), k) * scale
    ahead = torch.arange(key.shape[1]) - torch.arange(query.shape[1])[:, None]
    ahead = ahead - {2: 0, 3: 1, 4: 1}[sparse_mode] * (key.shape[1] - query.shape[1])
    hidden = (ahead > next_tockens) | (-ahead > pre_tockens) if sparse_mode == 4 else ahead > 0
    weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
    return torch.einsum("bnqk,bknd->bqnd", weights, v).to(query.dtype), *[None] * 6


def npu_cross_entropy_loss(x, target, weight=None, reduction="mean"):
    assert target.dtype == torch.int64
    return F.cross_entropy(x, target, weight, reduction=reduction), x.log_softmax(-1), None, None


@torch.no_grad()  # it has no derivative
def npu_grouped_matmul(x, weight, *, group_list, split_item=0, group_type=None, group_list_type=0):
    (a,), (b,), ends = x, weight, group_list.tolist()
    assert (group_list.dtype, group_list_type, split_item in (2, 3)) == (torch.int64, 0, True)
    spans = [slice(*pair) for pair in zip([0, *ends], ends, strict=False)]
    if group_type == 0:
        assert (a.is_contiguous(), b.dim(), ends[-1]) == (True, 3, len(a))
        return [torch.cat([a[span] @ own for span, own in zip(spans, b, strict=True)])]
    assert (group_type, a.T.is_contiguous(), b.is_contiguous()) == (2, True, True)
    return [torch.stack([a[:, span] @ b[span] for span in spans])]
