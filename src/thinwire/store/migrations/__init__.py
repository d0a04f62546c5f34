"""Brings what earlier releases stored up to today's formats. Nothing else in thinwire knows of the older ones.

| Module | Upgrades |
|---|---|
| `headers` | the entries of checkpoints, models, and `Optimizer` and `Gossip` states |
| `automatic` | the automatic settings of format 1, which saved only the word "auto" |
| `folders` | a results folder that has no record of which files are thinwire's |

Two old forms cannot be rewritten from the file alone. A run that resumes must prepare its tables by the rules that it
began with, so `data/agreement/exchange.py` keeps those. And a checkpoint of format 1 lacks the buffers that a module does not
save, so the objective keeps its own.
"""
