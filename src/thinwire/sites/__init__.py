"""One site among others: it reaches only its neighbours, and goes on when they are lost.

| File | Job |
|---|---|
| `site` | the public `Site` |
| `roster`, `keys` | the sites file, and the certificates that it names |
| `frames`, `messages` | what travels: frames in chunks, and what each kind holds |
| `life` | a state machine for one neighbour's connections, from dialling to closing |
| `engine`, `connections`, `dial_faults` | run those over gRPC, on a thread of their own |
| `peers` | the training thread's view of that, and the one place where it waits |
| `facts`, `starting_weights` | what the sites agree on at the start, relayed along the links |
| `membership` | a state machine for links, catching up, breaking and the mean. **Start here** |
| `neighbour`, `actions` | what it knows of each neighbour, and what it can ask for |
| `averaging`, `shares` | its phase of the mean: who waits, and how the models add up |
| `model` | a site's model as named tensors |
| `member` | runs the membership over `peers` |
| `rounds`, `network` | a method's streams on the links |
| `lockstep` | a `Transport` for methods that need every site |
| `team` | all this for one run, as a front end sees it |
| `probe` | trying the links without training |

A *connection* to a neighbour carries frames. A *link* on it carries a method's rounds, and may close and open again
while the connection stays. Time and frames come only from `engine`, so the tests can run the rest under seeded
schedules.
"""
