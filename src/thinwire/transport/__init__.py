"""Bytes between the processes of a cluster, and the few collectives that are built on them.

A `Transport` carries *frames*: bytes with a `Label`, from one rank to another. `post` starts an exchange and returns a
function that waits for it, so a method can compute while its messages travel. The transport knows nothing of agents or
compressors. `exchange/` posts the rounds of a method, and `Collectives` serves set-up, evaluation and checkpoints.

The simulator is a cluster of one process, whose transport has no peers. Sites have their own links, in `sites/`.

| File | Job |
|---|---|
| `base` | the interface `Transport`. **Start here** |
| `gloo` | the transport between real processes: how they meet, and how a lost one is named |
| `collectives` | gather, broadcast and reduce, and a barrier at which one rank's error becomes everyone's |
| `remote` | work that rank 0 does for all |
| `placement` | which process holds which agents |
| `tensors` | tensors as bytes |
| `spool` | room for a whole model outside the working memory |
| `launch` | starting the processes of `--processes` |
"""
