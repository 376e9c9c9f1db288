"""`trouper demo`: a small fleet, a batch of refunds, and a worker killed halfway."""
