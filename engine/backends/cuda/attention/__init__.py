"""Attention through FlashInfer. For each step, `layout` decides which pages each row reads,
`inputs` sends that to the device, and `paged` plans and runs the kernels.
"""
