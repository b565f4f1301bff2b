"""A seeded fault run on the real cluster: `make chaos`.

`schedule` turns a seed into rounds of faults, `faults` carries them out, `traffic` and `watchers`
judge what happens meanwhile, and `run` ties them together.
"""
