"""A seeded fault run on the real cluster: `make chaos`.

`schedule` turns a seed into rounds of faults, and `faults` carries them out. `traffic`, `held`,
`watchers` and `memory` observe the cluster meanwhile, `verdict` judges each round, and `run` ties
them together.
"""
