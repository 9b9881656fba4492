"""The three ways to run a model: `cpu`, `cuda` and `reference`. Start at `load.load_runner`.

A back end implements `loading.layers.Layers` and `step.Runner`.
"""
