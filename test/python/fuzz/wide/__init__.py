"""Random programs on floats of every scale, and their gradients.

The rule is that where the program as written, computed in f32, is finite and accurate, so is kgen.
Nothing here uses kgen's reference.
"""
