"""NATS and nothing else: subjects, envelopes, mailboxes, the journal, events, blobs and dead letters."""
