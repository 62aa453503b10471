"""How the core's definitions are run quickly. An edit to the core needs no matching edit here."""
