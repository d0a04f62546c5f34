"""Writes and reads results and saved states. Each kind of file has one module, with its schema.

| File | Format | Module |
|---|---|---|
| `summary.json` | 1 | `summary` |
| `metrics.csv`, `events.csv` | that of the summary | `metrics`, `events` |
| `models/*.safetensors` | 2 | `models` |
| `checkpoints/*/` | 3 | `checkpoints` |
| an `Optimizer`'s `state_dict` | 3 | `states` |
| a `Gossip`'s `state_dict` | 2 | `states` |
| `.thinwire/agenda.json`, what a job's sites have agreed and found | 1 | `agenda` |
| `.thinwire/ledger/`, what each agent has spent of its privacy budget | 1 | `ledger` |
| `.thinwire/files.jsonl`, the record of which files are thinwire's | 1 | `folder` |

A reader refuses a newer format, and upgrades an older one through `migrations/`. That package lists the few
exceptions. To change a format, raise its number, add a migration, and store a sample of the old one among the tests.
The reader must call that migration. If the first bytes of the summary or of a CSV file change, update `OPENINGS` in
`migrations/folders.py` too.

`layout` has the files' names, `tensor_files` writes and reads safetensors, and `reading` has the errors that all share.
Nothing is ever pickled.
"""
