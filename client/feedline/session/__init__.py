"""A trainer's side of its connection to a daemon: uploads, jobs, and leases on shared memory."""
