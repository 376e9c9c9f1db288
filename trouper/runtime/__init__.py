"""What people start: scripts, clients, workers, the embedded broker and the command line."""
