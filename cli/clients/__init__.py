"""The flags of `stoker chat`, `bench` and `parallel`, whose work is in `scripts/`.

Each command is the module of its name. Start at its `main`.
"""
