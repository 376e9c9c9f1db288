"""The actor kernel. `activation.py` holds the order of writes on which every promise rests.

Four invariants:

1. The journal is the state. Each append is fenced by the entry before it, so a worker that acts on a
   stale read, or wrongly thinks that the owner is dead, changes nothing.
2. An effect starts, and mail is sent, only after the entry that calls for it is committed.
3. An entry's mail is sent before the next entry is written, so only the last entry's can be unsent.
4. While an actor has work left, one message in its mailbox stays unacknowledged. When the worker that
   keeps it alive dies, the broker hands it to another.
"""
