import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from marula.kernels.cpu.unpadded_attention import unpadded_attention


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(4, 4, 32), (6, 2, 8), (1, 1, 80)])
def test_each_text_sees_only_itself(heads, kv_heads, size, causal):
    torch.manual_seed(0)
    lengths = [7, 70, 1, 32, 13, 100]
    # Slices of one projection, as GPT-2 has them.
    rows = 2 * torch.randn(sum(lengths), heads + 2 * kv_heads, size)
    query, key, value = rows.transpose(0, 1).split([heads, kv_heads, kv_heads])
    # A text that overflowed must not spoil those after it.
    key[:, 7:77] = value[:, 7:77] = torch.nan
    texts = zip(*(each.split(lengths, 1) for each in (query, key, value)), strict=True)
    expected = [
        scaled_dot_product_attention(*each, scale=0.3, is_causal=causal, enable_gqa=True) for each in texts
    ]
    found = unpadded_attention(query, key, value, lengths, 0.3, causal).transpose(0, 1)
    torch.testing.assert_close(found, torch.cat(expected, 1), atol=1e-4, rtol=1e-4, equal_nan=True)
    # A text's last token sees all of it either way.
    last = torch.tensor(lengths).cumsum(0) - 1
    pooled = unpadded_attention(query[:, last], key, value, lengths, 0.3, False).transpose(0, 1)
    torch.testing.assert_close(pooled, found[:, last], atol=1e-5, rtol=1e-5, equal_nan=True)
