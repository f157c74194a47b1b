"""Groups of ranks and their collectives. Every backend quirk lives here."""
