"""The model families, one file each: its config, its maths and its tensors' names.

Start at `llama`. A new family is a file like it and a line in `registry.FAMILIES`.
"""
