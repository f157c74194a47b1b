"""What the tests share. No test module imports another, so anything that two need lives here."""
