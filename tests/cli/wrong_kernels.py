"""Kernels that are almost right, for `nsa-plugin check --candidate` to reject."""

import torch

from nsa_plugin import Metadata
from nsa_plugin.reference import metadata, select


def _each(out):
    return [out] if isinstance(out, Metadata) else out


def forgets_the_leading_zero(out, *batch):
    before = [item.cu_seqlens_k[0].clone() for item in _each(out)]
    metadata.build_metadata(out, *batch)
    for item, value in zip(_each(out), before, strict=True):
        item.cu_seqlens_k[0] = value


def forgets_the_third_backend(out, *batch):
    metadata.build_metadata(_each(out)[:2], *batch)


def right_slots(table, tokens, page_size, out):
    out.copy_(select.gather_kv_slots(table, tokens, page_size))


def writes_one_past_the_end(table, tokens, page_size, out):
    right_slots(table, tokens, page_size, out)
    out.as_strided((out.numel() + 1,), (1,))[-1] = -1


def clobbers_its_input(table, tokens, page_size, out):
    right_slots(table, tokens, page_size, out)
    tokens.clamp_(min=0)


def counts_the_last_page_as_full(*inputs, out):
    select.gather_kv_pages(*inputs, out=out)
    out[1].add_(-out[1] % inputs[4])


def right_softmax(x, inplace=False):
    result = torch.softmax(x.double(), -1).to(x.dtype)
    return x.copy_(result) if inplace else result


def drops_the_smallest_probabilities(x, inplace=False):
    result = right_softmax(x, inplace)
    return result.masked_fill_(result < 1e-9, 0)


def does_not_subtract_the_maximum(x, inplace=False):
    result = (x.float().exp() / x.float().exp().sum(-1, keepdim=True)).to(x.dtype)
    return x.copy_(result) if inplace else result
