"""What Feedline observes of the process and the machine that it runs in."""
