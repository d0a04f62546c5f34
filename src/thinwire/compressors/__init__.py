"""Compressors turn a row of `d` values into few bytes, and back. The bytes that a run reports are these.

There are two ways to write one, both in `base`. A `Compressor`, which is what users write, encodes and decodes one
row. A `Codec` is a compressor that takes the rows of all local agents at once. It first makes a `Packet`,
which holds the rows as their receivers will see them, and packs bytes only for the rows that leave the process. The
built-in compressors are codecs, and `codec_of` makes a codec of any other, so `exchange/` deals with codecs alone.

**To add a compressor:**

1. Write a class in a file of its own: a `Compressor`, or for speed a `Codec` such as `identity` or `qsgd`. Give it
   `max_bytes`, a `delta` or an `omega`, and a `__str__` that returns its name with its argument, as in "qsgd:4". If it
   keeps a number of entries, hold that as a `Count` named `k`, where "per-tensor" and `Gossip` look for it.
2. Add it to `COMPRESSORS` in `names`. Settings, experiment files and `thinwire list` all read that table. The list
   shows the first sentence of the class's docstring.
3. Add its name to `NAMES` in `tests/network/test_compressors.py`, which holds a codec to the contract, and add a row
   to `docs/compressors.md` and to the table below.
4. If `thinwire tune` is to search its level, extend `LEVEL` and `_add_compression` in `experiments/search.py`.

One that lives outside thinwire needs only the class. Pass an object of it, or name it as "FILE.py:CLASS".

| File | Job |
|---|---|
| `base` | `Compressor`, its `Context`, and `Codec`. **Start here** |
| `names` | the table of names, and how a text such as "top-k:5%,per-tensor" becomes a compressor |
| `identity`, `top_k`, `sign`, `rand_k`, `qsgd`, `bits` | the built-in compressors |
| `per_tensor`, `cosine` | the options "per-tensor" and "dct", which wrap any compressor |
| `count` | the `K` of a sparse compressor: a number or a share |
| `packing` | floats, small integers and positions as bytes |
"""

from thinwire.compressors.base import Compressor, Context
from thinwire.compressors.names import COMPRESSORS, make_compressor

__all__ = ["COMPRESSORS", "Compressor", "Context", "make_compressor"]

# `names` imports every compressor, so `base` cannot import it, and is handed the function here.
Compressor._from_setting = make_compressor
