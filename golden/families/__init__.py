"""Tiny checkpoints of today's model families in their public layouts, made on demand from a seed.

Nothing is trained. The tokens lie on one orbit, and a target's lm_head is its embedding moved one token along it. So a
target goes on along the orbit unless its layers, which are random and read the whole context, outvote that. They do
about one time in five. A head knows the orbit, which makes long runs of accepted drafts common.
"""
