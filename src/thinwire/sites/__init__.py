"""Trains one site among others. It reaches only its neighbours, and goes on when they are lost.

Two state machines with no I/O decide everything, and the rest carries out what they decide:

    SiteTeam              what a `Driver` sees
      SiteLinks             sends rounds, and applies them as they arrive
      MembershipRunner      runs Membership: links, catching up, breaking, the mean
        Dispatcher            hands frames to their handlers, and is the one place that waits
          Agenda                only in a job: has its own Dispatcher, and shows a run only the neighbours in that run
            GrpcEndpoint          runs Connections for each neighbour: dialling, heartbeats, closing

A *connection* to a neighbour carries frames. A *link* on it carries a method's rounds, and may close and open again
while the connection stays. Time and frames come only from the endpoint, so the tests can run all above it under seeded
schedules.

**A site rejoins** in these steps. Sites in lockstep never do: all stop when one is lost.

1. `Connections` dials until a connection opens. A process that has restarted is first given the run's `Facts`. In a
   job of several runs it passes through those that are over, as `training/at_site.py` says.
2. `Membership` sees from the neighbour's status how far behind we are. A site that has restarted, or was cut off from
   all for more than a few steps, asks for a neighbour's point and takes it. `_is_outdated_by` has the cases.
3. `MembershipRunner.settle` hands that to `SiteModel.rejoin`, which calls `Driver._rejoin` for each part. The part
   loads the point, and its method starts afresh.
4. `Membership` opens the links, and `SiteStream` gives them new public copies.

| File | Job |
|---|---|
| `site`, `options` | the public `Site`, and the limits on its options |
| `team`, `group_team` | all this for one run, as a front end sees it, at a site of one rank or of several |
| `membership` | the state machine for links, catching up, breaking and the mean. **Start here** |
| `neighbour`, `actions`, `runner` | what it knows of each neighbour, what it can ask for, and what does that |
| `averaging`, `shares` | its phase of the mean: who waits, and how the models add up |
| `pools`, `tree` | sums of tallies over the sites, and the tree that they share with the mean |
| `agenda` | which of a job's runs each neighbour is in, and the records that outlast a run |
| `model` | a site's model as named tensors |
| `streams` | schedules the rounds of `exchange/link_state.py` on real links |
| `mailbox` | all that those need of the membership |
| `relay/` | passes each site's messages on to all others, for a method with a shared point |
| `lockstep` | a `Transport` for methods that need every site at every step |
| `facts`, `starting_weights` | what the sites agree on at the start, relayed along the links |
| `dispatcher` | the training thread's view of the connections |
| `connections` | the state machine for one neighbour's connections, from dialling to closing |
| `endpoint`, `grpc_calls`, `dial_faults`, `proxy` | runs those over gRPC, on a thread of their own |
| `frames`, `messages` | what travels: frames in chunks, and what each kind holds |
| `roster`, `keys` | the sites file, and the certificates that it names |
| `probe` | tries the connections without training |
"""
