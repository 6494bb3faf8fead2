"""The tuner. docs/tuning.md is its manual.

`search` picks candidates, and hands them to a `farm` of `worker` processes. Some of those compile,
and one for each GPU runs a `bench`. The winner goes to the `store`, where calls find it.
"""
