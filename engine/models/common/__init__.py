"""What the families are written with. `config.ModelConfig` is what each one subclasses, `specs`
describes a layer, and `builder.Builder` lists the operations.
"""
