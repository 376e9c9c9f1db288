"""Actors that users define: typed state, and a handler for each type of message."""
