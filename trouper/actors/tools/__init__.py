"""Tools, the one executor that runs them, and toolsets, which are that executor as an actor."""
