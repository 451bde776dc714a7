"""Block-sparse grouped-query attention: selecting blocks of tokens, and attending to them."""
