"""Programs that use a server from outside, over HTTP.

`chat/` and `load/` are the commands `stoker chat`, `bench` and `parallel`, and `client/` is what
they share. `dev/` and `gpu_check` are for developers, and are not in the wheel.
"""
