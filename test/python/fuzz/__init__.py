"""Random programs, run on the emulator or a GPU and compared with the reference.

`python -m fuzz FIRST LAST`, in test/python, runs a range of seeds. `--wide` and `--chains` run
the programs of those modules.
"""
