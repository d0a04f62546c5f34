"""How agents that cannot see each other's files come to encode them alike.

1. Each process sums up each of its files as `FileFacts`: its columns, common categories, classes and means.
2. The processes exchange these facts, in one message. No row ever travels.
3. Each process derives the same `Schema` from everyone's facts, or makes the same refusal.

| File | Job |
|---|---|
| `facts` | all that is told about a file. **Start here** |
| `exchange` | sending and receiving the facts, also in a run that version 0.2 began |
| `schema` | from everyone's facts to the inputs and the classes |
| `conflicts` | refusing files that can be read together, but seem to mean different things |
| `warm_start` | holding new training data to the schema of a saved model |

The fill and the scaling follow from the same facts, in `data/statistics.py`.
"""
