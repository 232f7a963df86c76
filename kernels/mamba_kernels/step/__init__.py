"""One step of the selective scan, for decoding."""
