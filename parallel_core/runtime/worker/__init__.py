"""The worker's side: a child process that holds one device and answers the host's requests."""
