"""What a method sees of the other agents, and all that it sends them.

A *stream* is one exchanged quantity, such as DoCoM's `X`. Each of its messages is a compressor's packet. That is
applied as it is within a process, and packed into one frame for each other process that needs it. A method sends
nothing else:

| When | Stream | From, to | Holds |
|---|---|---|---|
| `CompressedGossip.send` | `gossip-N` | each agent, to its neighbours | `Q(x - copy)` |
| `Network.mix` | `mix-N`, `tracker-N` | each agent, to its neighbours | its row, whole |
| `RelayedPoint.send` | `relay-N` | each agent, to all others | `Q(change)` |
| relayed points have parted | `relay-N/reunion` | the agent with the most messages, to the others | its `S`, whole |
| `Uplink.average`, `Network.average` | `uplink-N`, `average` | each agent, to the server | `Q(row)`, or the row |
| at once after that | the same with `/down` | the server, to each process | the mean, whole |
| a reopened link's first `send` | `gossip-N/opening` | its lower end, to the other | its row, whole |
| an agent joins | `join` | a neighbour, to it | its point, whole |

`pull` sends nothing: it waits for the last `send`. So does `due_flow`, once that round is due. If links can change, a
message goes only over those that are on and have no round under way. In a simulation nothing travels to say which
those are, as the timetable tells both ends. Real sites do tell each other more: see `sites/messages.py`.

| File | Job |
|---|---|
| `network`, `gossip`, `relay`, `uplink` | what a method calls |
| `streams` | what a stream is, on any kind of links |
| `link_state` | a round on a link that can change: its copies, its ledger and a tracker's debt |
| `changing` | what its two schedulers share: `timetabled`, and `sites/streams.py` |
| `timetabled`, `ends` | runs the rounds of simulated links as a timetable says, and numbers the links' ends |
| `fixed` | the cheaper form for a graph that never changes: one copy for each agent |
| `relay_stream`, `relay_timetabled` | relayed messages on a fixed graph, and on a timetable. See also `sites/relay/` |
| `server` | the way to the server and back |
| `buckets` | cuts a large model into pieces, so that a round needs little memory |
| `channel`, `routes` | one stream's messages: from rows to packets to frames, and back |
| `outbox` | fetches packed messages from a GPU, many in one copy |
| `traffic` | what all streams share: the transport, the step, and the counts |
| `soundness`, `statistics` | whether a model's weights, and its buffers, are fit to share |
| `gauged` | a transport that asks that of every frame |
"""
