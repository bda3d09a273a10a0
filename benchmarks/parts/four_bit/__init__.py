"""The headline: one model at 4 bits, in the formats that people have, against the peers at 4 bits."""
