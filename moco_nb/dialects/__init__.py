"""The frameworks' ops, and what each one means in Canonical.

Every dialect has one layout. `dialect` holds its ops and says which attributes are harmless.
`lower` registers the lowerings, with a module for each family of ops, named alike in all dialects:
`elementwise`, `reductions`, `linear`, `windows`, `images`, `movement`, `indexing`, `recurrent`,
`control` and `quantization`. A dialect adds modules for what it has much more of.
"""
