"""Random programs, run on the emulator and compared with the reference.

`python -m fuzz FIRST LAST`, in test/python, runs a range of seeds.
"""
