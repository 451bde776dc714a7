"""DeepGEMM's decode scorer in torch. It reads the cache's bytes, and checks its arguments."""

import torch


class PagedScorer:
    def __init__(self, scores):
        """`scores` takes queries, keys and weights. `groups` gets each call's [groups, rows]."""
        self._scores, self.groups = scores, []

    def get_num_sms(self):
        return 132

    def get_paged_mqa_logits_metadata(self, lengths, page_size, sms):
        assert lengths.min() > 0 and (page_size, sms) == (64, 132)
        return lengths.clone()

    def fp8_paged_mqa_logits(
        self, queries, cache, weights, lengths, tables, schedule, width, clean_logits
    ):
        """A group reads as many keys as its last row sees. Other columns get the worst values."""
        assert torch.equal(schedule, lengths) and cache.shape[1:] == (64, 1, 132)
        assert all(each.is_contiguous() for each in (queries, weights, lengths))
        self.groups.append(list(lengths.shape))
        queries, weights = queries.as_subclass(torch.Tensor), weights.unflatten(0, lengths.shape)
        result = weights.new_full((*lengths.shape, width), torch.inf)
        for group, (table, count) in enumerate(zip(tables, lengths[:, -1].tolist(), strict=True)):
            pages = cache.flatten(1)[table[: -(-count // 64)]]
            keys = pages[:, :8192].reshape(-1, 128).view(torch.float8_e4m3fn)
            scales = pages[:, 8192:].reshape(-1).view(torch.float32)
            every = self._scores(queries[group], keys, weights[group]) * scales
            result[group, :, :count] = every[:, :count]
        return result.flatten(0, 1)


def fill_index_cache(cache, keys):
    """Write [pages * 64, 128] keys with scales of 1."""
    cache[:, :8192] = keys.to(torch.float8_e4m3fn).view(torch.uint8).view(-1, 8192)
    cache[:, 8192:].view(torch.float32).fill_(1)
