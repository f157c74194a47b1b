"""The host's side: it starts the workers, sends them requests and watches them."""
