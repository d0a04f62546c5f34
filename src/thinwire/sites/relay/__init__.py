"""Passes each site's messages on to all others, for a `RelayedPoint`.

**On its way.** Every site tells all others which links it has, in an `Announcement`. From those all draw the same
`SiteMap`, with a tree for each sender. A site checks each message, keeps it, and pushes it to its children in that
tree. So it crosses `n - 1` links. Whenever the routes change, neighbours list what they hold, and ask for the rest.

**Waiting.** When a round is due, a site waits for the message of every site that the routes reach, unless that site has
said that it will send none. So with no fault all apply the same messages in the same order, and hold the same bits.

**Once, and no more.** A site's `RelayRecord` names the messages that are in its point. It travels and is saved with
that point. After a few rounds the names are *sealed*: only a digest and a count of them are kept, and a message of
those rounds is too late from then on. So the record stays small.

**After a long split.** Neighbours compare their seals. If those differ, one side has missed messages for good. The site
with fewer takes the other's point and record, as one that has restarted does, and that spreads through its side.

| File | Job |
|---|---|
| `log` | the messages that a site holds, and the record of those that it has applied. **Start here** |
| `routes` | who is connected, and along which links a message goes |
| `carrier` | checks messages, passes them on, and fills gaps |
| `mailbox` | all this as a stream sees it: naming a message, and waiting for a round |
| `stream` | makes and applies one stream's messages |
"""
