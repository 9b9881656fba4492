"""Makes several processes one tensor-parallel replica. Every module here imports torch.

`join` connects the ranks, `plans` keeps them in step, and `collectives` adds up their results.
"""
