"""One site among others: it reaches only its neighbours, and goes on when they are lost.

| File | Job |
|---|---|
| `site` | the public `Site` |
| `roster`, `keys` | the sites file, and the certificates that it names |
| `frames`, `messages` | what travels: frames in chunks, and what each kind holds |
| `life` | one neighbour's connections, from dialling to closing. It does no I/O |
| `engine` | runs those lives over gRPC, on a thread of its own |
| `peers` | the training thread's view of that: who is connected, and their frames |
| `facts` | what the sites agree on at the start, relayed along the links |
| `member` | opening links for training, and coming back |
| `rounds`, `network` | a method's streams on those links |
| `averaging` | the mean over the connected sites |
| `lockstep` | a `Transport` for methods that need every site |
| `team` | all this for one run, behind `Collectives` |
| `probe` | trying the links without training |

Only `engine` touches a socket or a clock, so the tests run the rest under seeded schedules.
"""
