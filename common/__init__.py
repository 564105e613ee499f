"""The library behind the Bytes in Flight labs.

Import the subject that you need: `lab`, `tpu`, `fp8` or `int4`. Only then is JAX or
PyTorch loaded.
"""
