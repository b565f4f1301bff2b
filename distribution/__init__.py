"""Builds what `make dist` writes: one self-contained tree, as a tarball, a .deb and an .rpm.

`inputs` pins and fetches what goes in, `tree` lays it out, and `archives` packs it.
"""
